"""The signatures of a SavedModel. Every input and output has the batch axis first, as server-side batching requires."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_capsnet.export import image_decoding, inference
from keras_capsnet.export.raw_inputs import RawInputs
from keras_capsnet.layers.input_scaling import is_off_scale, is_within_limits
from keras_capsnet.ops.fused.substitution import disable_kernels
from keras_capsnet.schema import get_primary_schema, list_inputs, map_inputs
from keras_capsnet.tasks import Task
from keras_capsnet.tasks.inference import create_inference_function

Outputs = dict[str, tf.Tensor]


def _create_tf_function(function: Callable[[tf.Tensor], Any], spec: Any) -> Any:
    def call_without_kernels(inputs: tf.Tensor) -> Any:
        with disable_kernels():  # so that verification and timing use the operations that a server runs
            return function(inputs)

    return tf.function(call_without_kernels, input_signature=[spec], autograph=False)


def _create_signature(function: Callable[[Any], Outputs], raw_inputs: RawInputs) -> Any:
    """Return `function` as a `tf.function` of the raw inputs that checks their shapes, which TF Serving does not do.

    The check uses `EnsureShape`, because a comparison with `tf.shape` would be constant-folded.
    """
    return _create_tf_function(
        lambda inputs: function(raw_inputs.encode(_ensure_shapes(inputs, raw_inputs))), raw_inputs.specs
    )


def _ensure_shapes(inputs: Outputs, raw_inputs: RawInputs) -> Outputs:
    return {
        name: tf.raw_ops.EnsureShape(input=inputs[name], shape=spec.shape) for name, spec in raw_inputs.specs.items()
    }


def _invalidate_wrong_scale(inputs: tf.Tensor, limits: tuple[float, float, float] | None) -> tf.Tensor:
    """Replace each example whose scale does not match `limits` with NaN, independently of the rest of the batch."""
    if not limits:
        return inputs
    axes = list(range(1, len(inputs.shape)))

    def replace_examples() -> tf.Tensor:
        is_rejected = is_off_scale(inputs, limits, keras.ops, axes)
        return tf.where(tf.reshape(is_rejected, (-1, *[1] * len(axes))), math.nan, inputs)

    is_in_range = is_within_limits(tf.reduce_min(inputs, axes), tf.reduce_max(inputs, axes), limits)
    return tf.cond(tf.reduce_all(is_in_range), lambda: inputs, replace_examples)


def _require_any_valid(outputs: Outputs, message: str) -> Outputs:
    """Fail only if every example is invalid, because the server may have batched several clients' requests."""
    condition = tf.reduce_any(outputs["valid"]) | (tf.size(outputs["valid"]) == 0)
    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return {name: tf.identity(values) for name, values in outputs.items()}


def _map_over_images(function: Any, padded: tf.Tensor, sizes: tf.Tensor) -> Outputs:
    """Apply the `tf.function` to each image at its own size, so that no result depends on the rest of the batch."""

    def apply_to_image(arguments: tuple[tf.Tensor, tf.Tensor]) -> Outputs:
        image, size = arguments
        return {name: values[0] for name, values in function(image[None, : size[0], : size[1]]).items()}

    outputs = function.get_concrete_function().structured_outputs
    signature = {name: tf.TensorSpec(values.shape[1:], values.dtype) for name, values in outputs.items()}
    return tf.map_fn(
        tf.autograph.experimental.do_not_convert(apply_to_image), (padded, sizes), fn_output_signature=signature
    )


def build_signatures(model: keras.Model) -> dict[str, Any]:
    """Return the `tf.function` of each signature that `model` supports, by signature name."""
    raw_inputs, compute_outputs = RawInputs(model), inference.build_inference_function(model)
    if not isinstance(model, Task):
        return {"serving_default": _create_signature(compute_outputs, raw_inputs)}
    spec = map_inputs(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), model.input)
    # Traced once and called by two signatures, so that the file contains one copy of the graph.
    forward_pass, schema = _create_tf_function(compute_outputs, spec), model.reads
    limits = map_inputs(lambda layer: layer.scale_limits, model.preprocessor.scaling)
    message = "The inputs hold NaN, infinite or extreme values"
    if model.value_range:
        min_value, max_value = model.value_range
        message += f", or are on another scale: the model takes values from {min_value:.4g} to {max_value:.4g}"

    def create_array_signature(function: Callable[[Any], Outputs]) -> Any:
        def call_on_valid(inputs: Any) -> Outputs:
            return _require_any_valid(function(map_inputs(_invalidate_wrong_scale, inputs, limits)), f"{message}.")

        return _create_signature(call_on_valid, raw_inputs)

    image_name, image_schema = raw_inputs.primary_name, get_primary_schema(schema)

    def predict_bytes(inputs: Outputs) -> Outputs:
        batch = image_decoding.decode_batch(inputs["image_bytes"], image_schema)
        raw = _ensure_shapes({**inputs, image_name: image_schema.from_pixels(batch.pixels)}, raw_inputs)
        if image_schema.variable_size:
            sizes = tf.cast(tf.round(batch.scales * image_schema.grid), tf.int32)
            outputs = _map_over_images(forward_pass, raw[image_name], sizes)
        else:
            outputs = forward_pass(raw_inputs.encode(raw))
        if image_schema.short_side:
            outputs = model.merge_windows(outputs, batch, tf.size(inputs["image_bytes"]))
        return _require_any_valid(model.add_serving_outputs(outputs), "None of the image files can be decoded.")

    signatures = {"serving_default": create_array_signature(lambda x: model.add_serving_outputs(forward_pass(x)))}
    if image_schema.accepts_image_files and sum(bool(each.grid) for each in list_inputs(schema)) == 1:
        specs = {name: spec for name, spec in raw_inputs.specs.items() if name != image_name}
        signatures["predict_bytes"] = _create_tf_function(
            predict_bytes, specs | {"image_bytes": tf.TensorSpec((None,), tf.string, "image_bytes")}
        )
    for name, function in model.get_extra_signatures().items():
        signatures[name] = create_array_signature(create_inference_function(model, function))
    return signatures
