"""The kernels' tracer, on-disk cache and thread pool, and the lazy import of llvmlite."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from kernel_harness import requires_kernels

from keras_capsnet.ops.kernels import compiler, cpu, language

pytestmark = requires_kernels


@pytest.mark.parametrize("condition", [lambda index: index == 0, lambda index: index != 0, bool])
def test_python_cannot_branch_on_a_traced_index(condition):
    with pytest.raises(TypeError, match="traced Index"):
        language.trace_kernel(condition, [int])


def test_ir_is_compiled_once_and_corrupt_cache_file_is_replaced(monkeypatch, tmp_path):
    ir_text = "define i64 @get_constant() { ret i64 42 }"
    generate_object_code = mock.Mock(wraps=compiler._generate_object_code)
    monkeypatch.setattr(compiler, "_generate_object_code", generate_object_code)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for should_truncate, expected_count in ((False, 1), (True, 1), (False, 2), (False, 2)):
        assert compiler.compile_ir(ir_text, cpu.get_cpu_target()).get_function_address("get_constant")
        assert generate_object_code.call_count == expected_count
        [cache_path] = tmp_path.glob("keras_capsnet/*")
        cache_path.write_bytes(cache_path.read_bytes()[: -8 if should_truncate else None])


MIRRORED_TRAINING_SCRIPT = """
import json, sys, threading
import tensorflow as tf
import keras_capsnet as kc

is_llvmlite_imported = "llvmlite" in sys.modules
tf.config.threading.set_intra_op_parallelism_threads(3)
[device] = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(device, [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np

def compute_weight_update(strategy):
    with strategy.scope():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((512, 8)), kc.layers.RoutedCapsules(10, 16, 2)])
        model.compile(keras.optimizers.SGD(10.0), "mse")
        initial_weights = model.get_weights()[0]
    model.fit(np.random.default_rng(0).normal(size=(16, 512, 8)), np.ones((16, 10, 16)), batch_size=16, verbose=0)
    return model.get_weights()[0] - initial_weights

actual = compute_weight_update(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
worker_count = sum(thread.name == "keras_capsnet" for thread in threading.enumerate())
expected = compute_weight_update(tf.distribute.get_strategy())
print(json.dumps([is_llvmlite_imported, worker_count, float(np.abs(actual - expected).max() / np.abs(expected).max())]))
"""


@pytest.mark.slow
def test_two_replicas_match_one_in_new_process_with_unwritable_cache(tmp_path):
    (regular_file := tmp_path / "a file").touch()
    environment = {**os.environ, "XDG_CACHE_HOME": str(regular_file), cpu.ENVIRONMENT_VARIABLE: "avx2"}
    process = subprocess.run(
        [sys.executable, "-c", MIRRORED_TRAINING_SCRIPT], env=environment, capture_output=True, text=True, check=True
    )
    is_llvmlite_imported, worker_count, relative_error = json.loads(process.stdout)
    assert not is_llvmlite_imported and worker_count == 2 and relative_error < 1e-4
