"""Fused CPU kernels on NumPy arrays, written in Python and JIT-compiled by LLVM. Independent of TensorFlow.

Kernels are written in `language`. `jit` traces them to LLVM IR, `compiler` compiles the IR to machine code, and
`thread_pool` runs it on several threads. `matmul` is the register-tiled matrix product that the kernels share.
"""
