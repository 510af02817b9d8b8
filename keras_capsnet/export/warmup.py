"""Warm-up requests. TF Serving runs them when it loads a version, so that the first real request has normal latency."""

from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import wrappers_pb2
from google.protobuf.message import Message

_BATCH_SIZES = (1, 8)


def write_requests(
    version_directory: Path, input_specs: dict[str, list[tf.TensorSpec]], fill_values: dict[str, Any]
) -> None:
    """Write one warm-up request for each signature and batch size.

    Args:
        version_directory: The directory of the SavedModel.
        input_specs: The inputs of each signature, by signature name.
        fill_values: The value of each input by name, by default 0. `image_bytes` gets a black JPEG image.
    """
    (assets_directory := version_directory / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(assets_directory / "tf_serving_warmup_requests")) as writer:
        for signature_name, specs in input_specs.items():
            for batch_size in _BATCH_SIZES:
                tensors = {spec.name: _create_tensor(spec, batch_size, fill_values.get(spec.name, 0)) for spec in specs}
                writer.write(_encode_prediction_log(signature_name, tensors))


def _create_tensor(spec: tf.TensorSpec, batch_size: int, fill_value: Any) -> Message:
    value = tf.io.encode_jpeg(tf.zeros((8, 8, 3), tf.uint8)).numpy() if spec.name == "image_bytes" else fill_value
    return tf.make_tensor_proto(value, spec.dtype, (batch_size, *(size or 32 for size in spec.shape[1:])))


def _encode_prediction_log(signature_name: str, tensors: dict[str, Message]) -> bytes:
    """Serialize a `PredictionLog` without `tensorflow-serving-api`, which would pin TensorFlow and add gRPC stubs."""
    model_spec = _encode_field(1, _encode_field(3, signature_name.encode()))
    inputs = b"".join(
        _encode_field(2, _encode_field(1, name.encode()) + _encode_field(2, tensor.SerializeToString()))
        for name, tensor in tensors.items()
    )
    return _encode_field(6, _encode_field(1, model_spec + inputs))  # predict_log.request


def _encode_field(field_number: int, content: bytes) -> bytes:
    """Serialize a length-delimited protocol buffer field (bytes, string or message) as tag, length and content."""
    return bytes([field_number << 3 | 2]) + wrappers_pb2.BytesValue(value=content).SerializeToString()[1:]
