"""Inference with each export format's own runtime. The functions in `RUNTIMES` return the first output."""

import json


def run_saved_model(path, inputs):
    import tensorflow as tf

    outputs = tf.saved_model.load(path).signatures["serving_default"](inputs=inputs)
    return outputs["scores" if "scores" in outputs else "output_0"].numpy()


def _compute_litert_outputs(path, inputs):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], inputs.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], inputs)
    interpreter.invoke()
    return {output["name"]: interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()}


def _compute_onnx_outputs(path, inputs):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    output_names = [output.name for output in session.get_outputs()]
    return dict(zip(output_names, session.run(None, {"inputs": inputs}), strict=True))


def run_litert(path, inputs):
    return next(iter(_compute_litert_outputs(path, inputs).values()))


def run_onnx(path, inputs):
    return next(iter(_compute_onnx_outputs(path, inputs).values()))


def compute_named_outputs(path, inputs):
    """Return all outputs of a LiteRT or ONNX file, and assert that their names match its JSON metadata."""
    outputs = (_compute_onnx_outputs if path.suffix == ".onnx" else _compute_litert_outputs)(path, inputs)
    assert list(outputs) == json.loads(path.with_name(f"{path.name}.json").read_text())["outputs"]
    return outputs


RUNTIMES = {"saved_model": run_saved_model, "litert": run_litert, "onnx": run_onnx}
