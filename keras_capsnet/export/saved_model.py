"""SavedModel export, into the numbered version directories that TF Serving polls."""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_capsnet.export import grouped_convolution, inference, signatures, verification, warmup
from keras_capsnet.schema import get_primary_schema, map_inputs
from keras_capsnet.support import files
from keras_capsnet.tasks import Task
from keras_capsnet.tasks.inference import create_inference_function


def export_saved_model(model: keras.Model, directory: str | Path) -> Path:
    """Export a model for TF Serving, as the next numbered version in `directory`.

    The SavedModel is verified against the Keras model and then published by an atomic rename, so a version is never
    incomplete and never replaces another. It includes warm-up requests.

    Every model gets the signature `serving_default`. For this package's models, batch normalization is folded into
    the kernels and `assets.extra/model.json` describes the inputs. Such a model also gets `predict_bytes` if it takes
    images, and `reconstruct` if it has a decoder.

    Args:
        model: One of this package's models, or any built Keras model with one `keras.Input`.
        directory: The model's base path in TF Serving, which is created if necessary.

    Returns:
        The new version's directory, such as `directory/1`.

    Raises:
        UserError: If the backend is not TensorFlow, a custom `model` has several inputs, it has non-finite
            weights, or verification fails.
    """
    directory, inference_model = Path(directory).expanduser(), inference.build_inference_model(model)
    functions, verifier = signatures.build_signatures(inference_model), verification.Verifier(model)
    root = tf.Module()
    root.weights = [variable.value for variable in inference_model.variables]
    # TensorFlow treats paths as glob patterns, so it works in a temporary directory whose path has no `[` or `*`.
    with tempfile.TemporaryDirectory() as temporary_directory:
        save_options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        with grouped_convolution.decompose_convolutions(inference_model):
            tf.saved_model.save(root, temporary_directory, functions, save_options)
        input_specs = {name: tf.nest.flatten(function.input_signature) for name, function in functions.items()}
        warmup.write_requests(Path(temporary_directory), input_specs, _get_warmup_values(model))
        if isinstance(model, Task):
            metadata = json.dumps(inference.build_metadata(model), indent=2)
            Path(temporary_directory, "assets.extra", "model.json").write_text(metadata)
        _verify_signatures(temporary_directory, verifier)
        with files.create_scratch_directory(directory) as scratch:
            # A new subdirectory gets the default permissions, whereas a temporary directory is private.
            (staging_directory := scratch / "staging").mkdir()
            for path in Path(temporary_directory).iterdir():
                path.move_into(staging_directory)
            files.sync_to_disk(staging_directory)
            return _publish_version(staging_directory, directory)


def _get_warmup_values(model: keras.Model) -> dict[str, Any]:
    """Return a valid value for each input of a task: the maximum of a random example."""
    example = inference.create_raw_example(model)
    return {name: values.max() for name, values in example.items()} if isinstance(model, Task) else {}


def is_export_of(version_directory: Path, model: keras.Model) -> bool:
    """Return whether `version_directory` contains a SavedModel that computes the same outputs as `model`."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            shutil.copytree(version_directory, temporary_directory, dirs_exist_ok=True)
            _verify_signatures(temporary_directory, verification.Verifier(model))
        except OSError, ValueError, KeyError, TypeError, tf.errors.OpError:
            return False
    return True


def _verify_signatures(version_directory: str, verifier: verification.Verifier) -> None:
    """Compare each signature of the SavedModel in `version_directory` with the verifier's reference model."""
    loaded, model = tf.saved_model.load(version_directory), verifier.reference
    exported, compute_outputs = loaded.signatures, inference.build_inference_function(model)

    def predict_reference(inputs: np.ndarray) -> dict[str, Any]:
        outputs = compute_outputs(inputs)
        return model.add_serving_outputs(outputs) if isinstance(model, Task) else outputs

    def predict_from_pngs(inputs: Any) -> dict[str, Any]:
        raw = verifier.raw_inputs.decode(inputs)
        pngs = [
            tf.io.encode_png(image)
            for image in (raw.pop(verifier.raw_inputs.primary_name) * 257).round().astype("uint16")
        ]
        return exported["predict_bytes"](image_bytes=tf.stack(pngs), **raw)

    extra_signatures = model.get_extra_signatures() if isinstance(model, Task) else {}
    references = {name: create_inference_function(model, function) for name, function in extra_signatures.items()}
    for name, reference in {"serving_default": predict_reference, **references}.items():
        verifier.verify(lambda inputs, name=name: exported[name](**verifier.raw_inputs.decode(inputs)), reference)  # type: ignore[misc]
    if "predict_bytes" not in exported or (schema := get_primary_schema(model.reads)).short_side not in (
        None,
        min(schema.grid),
    ):
        return
    black, white = schema.black_and_white

    def map_images(function: Callable[[np.ndarray], np.ndarray], inputs: Any) -> Any:
        return map_inputs(lambda values: function(values) if values.ndim > 2 else values, inputs)

    pixels = map_images(
        lambda x: ((np.clip((x - black) / (white - black), 0, 1) * 65535).round() / 257).astype("float32"),
        verifier.inputs,
    )
    verifier.verify(predict_from_pngs, lambda batch: predict_reference(map_images(schema.from_pixels, batch)), pixels)


def _list_versions(directory: Path) -> list[int]:
    return sorted(int(path.name) for path in directory.glob("*") if path.name.isascii() and path.name.isdigit())


def _publish_version(staging_directory: Path, directory: Path) -> Path:
    """Rename `staging_directory` to the next version number in `directory`, and return its new path.

    A rename onto a non-empty directory fails, so a concurrent export retries with the following number.
    """
    version = max(_list_versions(directory), default=0)
    while True:
        version += 1
        version_directory = directory / str(version)
        try:
            return staging_directory.rename(version_directory)
        except OSError:
            if not version_directory.exists():
                raise
