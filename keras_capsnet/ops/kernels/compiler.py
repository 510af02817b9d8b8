"""In-process compilation of LLVM IR to machine code, with an on-disk cache."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from keras_capsnet.ops.kernels.cpu import CpuTarget
from keras_capsnet.support import files

_DIGEST_BYTES = 32  # SHA-256
_lock = threading.Lock()


def compile_ir(ir_text: str, cpu_target: CpuTarget) -> Any:
    """Return an LLVM execution engine that owns the machine code of `ir_text` and resolves its function addresses."""
    from llvmlite import binding

    with _lock:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target_machine = binding.Target.from_default_triple().create_target_machine(
            cpu_target.name, cpu_target.features, opt=2, jit=True
        )
        cache_key = f"{cpu_target}{binding.llvm_version_info}{target_machine.triple}{ir_text}"
        object_code = _load_or_compile(cache_key, lambda: _generate_object_code(ir_text, target_machine))
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        engine.finalize_object()
    return engine


def _generate_object_code(ir_text: str, target_machine: Any) -> bytes:
    """Compile `ir_text` with few optimization passes, because a kernel is already unrolled and vectorized."""
    from llvmlite import binding

    module = binding.parse_assembly(ir_text)
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    module.verify()
    pass_manager = binding.create_new_module_pass_manager()
    pass_manager.add_sroa_pass()
    pass_manager.add_instruction_combine_pass()
    pass_manager.add_loop_rotate_pass()
    pass_manager.add_simplify_cfg_pass()
    pass_manager.run(module, binding.create_pass_builder(target_machine, binding.create_pipeline_tuning_options(1)))
    return target_machine.emit_object(module)


def _load_or_compile(cache_key: str, generate_code: Callable[[], bytes]) -> bytes:
    """Return the cached object code for `cache_key`, or call `generate_code` and cache its result.

    A cache file starts with the digest of its code. A corrupt, unreadable or unwritable file is a cache miss.
    """
    # Unlike `Path.expanduser`, `os.path.expanduser` does not raise when there is no home directory.
    cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    path = Path(cache_directory, "keras_capsnet", f"{hashlib.sha256(cache_key.encode()).hexdigest()[:32]}.kernel")
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        digest, object_code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest == hashlib.sha256(object_code).digest():
            return object_code
    object_code = generate_code()
    with contextlib.suppress(OSError), files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(hashlib.sha256(object_code).digest() + object_code)
    return object_code
