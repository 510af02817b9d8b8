"""Schema inference: heuristics that interpret a source. `ReaderOptions` has an option to override each one."""
