"""TensorFlow's training step as a StableHLO program, which JAX can run on a machine without TensorFlow.

A file contains the program, a description of each argument, and the loss that TensorFlow computed for those arguments.
"""

import json
import re
from pathlib import Path

import numpy as np

_MAX_STORED_ELEMENTS = 1024  # a larger array is stored as its mean and standard deviation, and resampled from a seed


def _describe_array(array):
    values = {"values": array.tolist()} if array.size <= _MAX_STORED_ELEMENTS else {"like": [array.mean(), array.std()]}
    return json.loads(json.dumps({"shape": array.shape, "dtype": array.dtype.name, **values}, default=float))


def _create_arguments(descriptions):
    rng = np.random.default_rng(0)
    return [
        np.array(
            description["values"]
            if "values" in description
            else rng.normal(*description["like"], description["shape"]),
            description["dtype"],
        )
        for description in descriptions
    ]


def export_train_step(trainer, training_data, path):
    import tensorflow as tf

    trainer.jit_compile = False
    trainer.train_on_batch(*training_data)  # builds the optimizer and the metrics
    trainer.reset_metrics()

    def run_step(*batch):
        return trainer.train_step(tf.nest.pack_sequence_as(training_data, batch))["loss"]

    batch = [tf.constant(array) for array in tf.nest.flatten(training_data)]
    compiled = tf.function(run_step, jit_compile=True, autograph=False)
    concrete_function = compiled.get_concrete_function(*batch)
    all_variables = [*trainer.variables, *trainer.optimizer.variables, *trainer.metrics_variables]
    variables = {id(variable.handle): variable.value for variable in all_variables}
    captured = [variables.get(id(tensor), tensor) for tensor in concrete_function.captured_inputs]
    descriptions = [_describe_array(np.asarray(tensor)) for tensor in (*batch, *captured)]
    arguments = _create_arguments(descriptions)
    for tensor, value in zip(captured, arguments[len(batch) :], strict=True):
        if isinstance(tensor, tf.Variable):
            tensor.assign(value)
    program = compiled.experimental_get_compiler_ir(*batch)(stage="stablehlo")
    loss = float(tf.function(run_step, autograph=False)(*arguments[: len(batch)]))
    Path(path).write_text(json.dumps({"program": program, "arguments": descriptions, "loss": loss}), encoding="utf-8")


def load_train_step(path):
    """Return a function that runs one step and blocks until it ends. The first step must reproduce the stored loss."""
    import jax
    import jax.extend
    from jaxlib import xla_client

    jax.config.update("jax_enable_x64", True)
    stored, device = json.loads(Path(path).read_text(encoding="utf-8")), jax.devices()[0]
    compiled = jax.extend.backend.get_backend().compile_and_load(
        stored["program"], xla_client.DeviceList((device,)), xla_client.CompileOptions()
    )
    arguments = [jax.device_put(array, device) for array in _create_arguments(stored["arguments"])]

    output_aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", stored["program"])

    def run_step():
        results = jax.block_until_ready(compiled.execute(arguments))
        for argument_index, result_index in output_aliases:  # a variable's buffer is donated to its new value
            arguments[int(argument_index)] = results[int(result_index)]
        return results[0]

    np.testing.assert_allclose(run_step(), stored["loss"], rtol=1e-4 if device.platform == "cpu" else 1e-2)
    return run_step
