"""Reporting the training devices, and any NVIDIA GPU that TensorFlow cannot use."""

import os
import shutil
import subprocess
import sys

import tensorflow as tf

from keras_capsnet.support import progress


def log_devices(strategy: tf.distribute.Strategy) -> None:
    gpus = tf.config.get_visible_devices("GPU")[: strategy.num_replicas_in_sync]
    names = [tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name) for gpu in gpus]
    local_devices = f"{len(gpus)} GPU{'s' * (len(gpus) > 1)} ({', '.join(names)})" if gpus else "the CPU"
    remote_count = strategy.num_replicas_in_sync - max(len(gpus), 1)
    remote_devices = f", and on {remote_count} more of the cluster's devices" if remote_count else ""
    progress.console.print(f"Training on {local_devices}{remote_devices}.")
    if not gpus and (gpu_name := _find_nvidia_gpu()):
        hint = (
            "On Windows it requires WSL2."
            if sys.platform == "win32"
            else 'Install the CUDA libraries with: pip install "keras-capsnet[gpu]"'
        )
        progress.console.print(f"This machine has an NVIDIA GPU ({gpu_name}) that TensorFlow cannot use. {hint}")


def _find_nvidia_gpu() -> str | None:
    """Return the name of the first GPU that `nvidia-smi` lists, unless CUDA_VISIBLE_DEVICES hides all GPUs."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (executable := shutil.which("nvidia-smi")):
        return None
    try:
        stdout = subprocess.run([executable, "-L"], capture_output=True, text=True, timeout=10, check=True).stdout
    except OSError, subprocess.SubprocessError:
        return None
    return stdout.partition(":")[2].partition("(")[0].strip() or None
