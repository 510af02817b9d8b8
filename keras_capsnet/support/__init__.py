"""Infrastructure that does not depend on capsules: argument validation, atomic writes, memory, progress and startup."""
