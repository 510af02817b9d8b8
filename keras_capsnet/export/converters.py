"""Conversion to LiteRT and ONNX files, with a dynamic batch size and named outputs."""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_capsnet.export import grouped_convolution, inference, verification
from keras_capsnet.ops.backend import use_portable_ops
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task


def export_litert(model: keras.Model, directory: str | Path) -> Path:
    """Export a model to LiteRT (TensorFlow Lite), after verifying the file's outputs against Keras.

    The file takes `inputs` at any batch size, and has the signature `serving_default`. For this package's models,
    the first output is the prediction, and `model.tflite.json` describes the inputs and lists the outputs in order.

    Args:
        model: One of this package's models, or any built Keras model with one `keras.Input`.
        directory: The output directory, which is created if necessary.

    Returns:
        The path `directory/model.tflite`.

    Raises:
        UserError: If the extra `keras-capsnet[litert]` is not installed, the backend is not TensorFlow, the file
            already exists, a custom `model` has several inputs, it has non-finite weights, or verification fails.
    """
    runtime = _import_optional_module("ai_edge_litert.interpreter", "litert")

    def convert_function(function: Any, output_names: list[str]) -> bytes:
        schema = _import_optional_module("ai_edge_litert.schema_py_generated", "litert")
        content = tf.lite.TFLiteConverter.from_concrete_functions([freeze_function(function)]).convert()
        input_names = [spec.name for spec in tf.nest.flatten(function.input_signature)]
        return _name_litert_tensors(schema, content, input_names, output_names)

    def run_model(content: bytes, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return runtime.Interpreter(model_content=content).get_signature_runner()(**inputs)

    return _export_file(model, Path(directory).expanduser() / "model.tflite", convert_function, run_model)


def _name_litert_tensors(schema: ModuleType, content: bytes, input_names: list[str], output_names: list[str]) -> bytes:
    """Name the outputs, and add the signature `serving_default`. The converter does neither for a frozen function."""
    import flatbuffers

    model = schema.ModelT.InitFromPackedBuf(content)
    graph, signature = model.subgraphs[0], schema.SignatureDefT()
    signature.signatureKey, signature.inputs, signature.outputs = "serving_default", [], []
    for entries, indices, names in (
        (signature.inputs, graph.inputs, input_names),
        (signature.outputs, graph.outputs, output_names),
    ):
        for index, name in zip(indices, names, strict=True):
            entries.append(entry := schema.TensorMapT())
            graph.tensors[index].name, entry.name, entry.tensorIndex = name, name, index
    model.signatureDefs, builder = [signature], flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def freeze_function(function: Any) -> Any:
    """Return the concrete function of a `tf.function`, with its variables converted to constants.

    The LiteRT converter's public API leaves them as uninitialized variables.
    """
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(function.get_concrete_function(), lower_control_flow=False)


def export_onnx(model: keras.Model, directory: str | Path) -> Path:
    """Export a model to ONNX (opset 17, or 19 with string inputs), after verifying the file's outputs against Keras.

    The file takes `inputs` at any batch size. For this package's models, the first output is the prediction, and
    `model.onnx.json` describes the inputs and lists the outputs in order.

    Args:
        model: One of this package's models, or any built Keras model with one `keras.Input`.
        directory: The output directory, which is created if necessary.

    Returns:
        The path `directory/model.onnx`.

    Raises:
        UserError: If the extra `keras-capsnet[onnx]` is not installed, the backend is not TensorFlow, the file
            already exists, a custom `model` has several inputs, it has non-finite weights, or verification fails.
    """
    tf2onnx, runtime = _import_optional_module("tf2onnx", "onnx"), _import_optional_module("onnxruntime", "onnx")

    def convert_function(function: Any, output_names: list[str]) -> bytes:
        opset, handlers = 17, dict[str, Any](UnsortedSegmentSum=(_convert_segment_sum, []))
        if any(spec.dtype == tf.string for spec in tf.nest.flatten(function.input_signature)):
            # `Equal` takes strings from opset 19, but tf2onnx's own handler would cast them to integers.
            opset, handlers["Equal"] = 19, (lambda graph, node, *_: node, [])
        options = {"opset": opset, "custom_op_handlers": handlers}
        onnx_model = tf2onnx.convert.from_function(function, function.input_signature, **options)[0]
        for output, name in zip(onnx_model.graph.output, output_names, strict=True):
            onnx_model.graph.node.add(op_type="Identity", input=[output.name], output=[name])
            output.name = name
        return onnx_model.SerializeToString()

    def run_model(content: bytes, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        output_names = [output.name for output in session.get_outputs()]
        return dict(zip(output_names, session.run(None, inputs), strict=True))

    return _export_file(model, Path(directory).expanduser() / "model.onnx", convert_function, run_model)


def _convert_segment_sum(graph: Any, node: Any, *_: Any) -> None:
    """Replace a tf2onnx `UnsortedSegmentSum` node, whose indices are a non-negative vector, with `ScatterElements`.

    tf2onnx's own handler pads every segment to the size of the largest, which takes gigabytes for a Hough accumulator.
    """

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        return graph.make_node(op_type, list(inputs), attr=attributes).output[0]

    def add_constant(name: str, values: Any) -> str:
        return graph.make_const(f"{node.name}/{name}", np.array(values, "int64")).output[0]

    (values, indices, segment_count), dtype = node.input, graph.get_dtype(node.output[0])
    segment_count = add_node("Cast", segment_count, to=graph.get_dtype(vector_shape := add_constant("vector", [1])))
    shape = add_node(
        "Concat", add_node("Reshape", segment_count, vector_shape), add_node("Shape", values, start=1), axis=0
    )
    zeros = add_node("Cast", add_node("ConstantOfShape", shape), to=dtype)
    indices = add_node("Reshape", indices, add_constant("column", [-1] + [1] * (graph.get_rank(values) - 1)))
    graph.replace_inputs(node, [zeros, add_node("Expand", indices, add_node("Shape", values)), values])
    node.type = "ScatterElements"
    node.attr.clear()
    node.set_attr("reduction", "add")


def _export_file(
    model: keras.Model,
    path: Path,
    convert_function: Callable[[Any, list[str]], bytes],
    run_model: Callable[[bytes, dict[str, np.ndarray]], dict[str, np.ndarray]],
) -> Path:
    """Serialize `model` with `convert_function`, verify the result through `run_model`, and write it to `path`."""
    metadata_path = path.with_name(f"{path.name}.json")
    if path.exists(follow_symlinks=False):
        raise UserError(f"{path} already exists. Remove it, or export to another directory.")
    outputs.require_replaceable(metadata_path)
    inference_model, verifier = inference.build_inference_model(model), verification.Verifier(model)
    compute_outputs = inference.build_inference_function(inference_model)
    output_names = inference.get_output_names(model)
    raw_inputs = verifier.raw_inputs

    def compute_output_list(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return list(compute_outputs(raw_inputs.encode(dict(zip(raw_inputs.specs, tensors, strict=True)))).values())

    function = tf.function(compute_output_list, input_signature=list(raw_inputs.specs.values()), autograph=False)
    with use_portable_ops(), grouped_convolution.decompose_convolutions(inference_model):
        content = convert_function(function, output_names)
    verifier.verify(
        lambda inputs: run_model(content, raw_inputs.decode(inputs)),
        inference.build_inference_function(verifier.reference),
    )
    if isinstance(model, Task):
        outputs.write_json(metadata_path, inference.build_metadata(model))
    with outputs.replace_file(path) as temporary_path:
        temporary_path.write_bytes(content)
    return path


def _import_optional_module(module_name: str, extra_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f'This format requires the module {error.name}. Install it with: pip install "keras-capsnet[{extra_name}]"'
        ) from None
