"""The thread pool that runs a compiled kernel.

Waking a thread takes as long as a small kernel, so after each job a worker spins briefly in machine code, polling for
the next. It calls `sched_yield` between polls.
"""

import ctypes
import functools
import threading
from contextvars import ContextVar
from typing import Any, NamedTuple

from keras_capsnet.ops.kernels import cpu, memory
from keras_capsnet.ops.kernels.compiler import compile_ir

thread_count = ContextVar("thread_count", default=1)  # threads that run a kernel's tasks, including the caller

# The job descriptor has six 64-bit words:
#   0  the ID of the active job, or 0       3  the address of the kernel's arguments
#   1  the number of workers running it     4  the address of the scratch memory
#   2  the address of the kernel            5  the bytes of scratch memory per thread
# Like TensorFlow's threads, every thread flushes denormals to zero (32832 is the FTZ and DAZ bits of MXCSR), so a
# result does not depend on which thread ran a task.
_SCHEDULER_IR = """
define internal void @call_kernel(ptr %descriptor, i64 %thread_index) {
  %mxcsr = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %mxcsr)
  %saved_mode = load i32, ptr %mxcsr
  %flush_mode = or i32 %saved_mode, 32832
  store i32 %flush_mode, ptr %mxcsr
  call void @llvm.x86.sse.ldmxcsr(ptr %mxcsr)
  %job = load {i64, i64, ptr, ptr, ptr, i64}, ptr %descriptor
  %kernel = extractvalue {i64, i64, ptr, ptr, ptr, i64} %job, 2
  %arguments = extractvalue {i64, i64, ptr, ptr, ptr, i64} %job, 3
  %scratch_base = extractvalue {i64, i64, ptr, ptr, ptr, i64} %job, 4
  %scratch_stride = extractvalue {i64, i64, ptr, ptr, ptr, i64} %job, 5
  %offset = mul i64 %scratch_stride, %thread_index
  %scratch = getelementptr i8, ptr %scratch_base, i64 %offset
  call void %kernel(ptr %arguments, ptr %scratch)
  store i32 %saved_mode, ptr %mxcsr
  call void @llvm.x86.sse.ldmxcsr(ptr %mxcsr)
  ret void
}
define void @run_job(ptr %descriptor, i64 %job_id, ptr %yield) {
  %busy_counter = getelementptr i64, ptr %descriptor, i64 1
  store atomic i64 %job_id, ptr %descriptor seq_cst, align 8
  call void @call_kernel(ptr %descriptor, i64 0)
  store atomic i64 0, ptr %descriptor seq_cst, align 8
  br label %check
check:
  %busy_count = load atomic i64, ptr %busy_counter seq_cst, align 8
  %is_done = icmp eq i64 %busy_count, 0
  br i1 %is_done, label %end, label %wait
wait:
  call i32 %yield()
  br label %check
end:
  ret void
}
define void @poll_jobs(ptr %descriptor, i64 %thread_index, ptr %yield) {
entry:
  %busy_counter = getelementptr i64, ptr %descriptor, i64 1
  br label %poll
poll:
  %last_job_id = phi i64 [0, %entry], [%last_job_id, %wait], [%job_id, %release]
  %spin_count = phi i64 [500, %entry], [%remaining_spins, %wait], [500, %release]
  %job_id = load atomic i64, ptr %descriptor seq_cst, align 8
  %is_new = icmp sgt i64 %job_id, %last_job_id
  br i1 %is_new, label %acquire, label %wait
acquire:
  atomicrmw add ptr %busy_counter, i64 1 seq_cst
  %active_job_id = load atomic i64, ptr %descriptor seq_cst, align 8
  %is_active = icmp eq i64 %active_job_id, %job_id
  br i1 %is_active, label %execute, label %release
execute:
  call void @call_kernel(ptr %descriptor, i64 %thread_index)
  br label %release
release:
  atomicrmw sub ptr %busy_counter, i64 1 seq_cst
  br label %poll
wait:
  call i32 %yield()
  %remaining_spins = sub i64 %spin_count, 1
  %should_spin = icmp sgt i64 %remaining_spins, 0
  br i1 %should_spin, label %poll, label %end
end:
  ret void
}
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
"""


class CompiledKernel(NamedTuple):
    engine: Any  # owns the machine code at `address`
    address: int
    scratch_size: int  # float32 values per thread


class _ThreadPool:
    """The calling thread and `size - 1` daemon workers."""

    def __init__(self, size: int) -> None:
        self._engine, self._size = compile_ir(_SCHEDULER_IR, cpu.get_cpu_target()), size
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        self._run_job = prototype(self._engine.get_function_address("run_job"))
        self._poll_jobs = prototype(self._engine.get_function_address("poll_jobs"))
        self._sched_yield = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p)
        self._descriptor, self._scratch, self._job_id = (ctypes.c_int64 * 6)(), memory.allocate_array(size, 0), 0
        self._wake_events = [threading.Event() for _ in range(1, size)]
        for index, event in enumerate(self._wake_events, start=1):
            threading.Thread(target=self._run_worker, args=(index, event), name="keras_capsnet", daemon=True).start()

    def _run_worker(self, thread_index: int, wake_event: threading.Event) -> None:
        while wake_event.wait():
            wake_event.clear()
            self._poll_jobs(self._descriptor, thread_index, self._sched_yield)

    def run_kernel(self, kernel: CompiledKernel, argument_words: Any) -> None:
        if self._scratch.shape[1] < kernel.scratch_size:
            self._scratch = memory.allocate_array(self._size, kernel.scratch_size)
            self._descriptor[4:6] = [self._scratch.ctypes.data, self._scratch.strides[0]]
        self._descriptor[2:4] = [kernel.address, ctypes.addressof(argument_words)]
        self._job_id += 1
        for event in self._wake_events:
            event.set()
        self._run_job(self._descriptor, self._job_id, self._sched_yield)


_get_thread_pool = functools.cache(_ThreadPool)
_job_lock = threading.Lock()


def run_kernel(kernel: CompiledKernel, argument_words: Any) -> None:
    """Run `kernel` to completion on `thread_count` threads. Concurrent calls are serialized."""
    with _job_lock:
        _get_thread_pool(thread_count.get()).run_kernel(kernel, argument_words)
