"""Detection as the commands see it."""

from typing import Any

import numpy as np
from PIL.Image import Image

from keras_capsnet.schema import InputSchema, Target
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.detection import batches, composition, drawing, templates
from keras_capsnet.tasks.detection.models import CapsDetector, ConvDetector
from keras_capsnet.tasks.detection.target import DetectionTarget
from keras_capsnet.tasks.spec import ComposedSplits, Monitor, TaskSpec

_MIN_EPOCHS, _MAX_EPOCHS = 6, 40  # of 1,024 patches
_DECIMAL_COUNTS = {"score": 6, "x": 3, "y": 3, "angle": 3, "length": 3, "completeness": 6}


class DetectionSpec(TaskSpec):
    name, capsule_model, twin_model, has_numeric_labels = "detection", CapsDetector, ConvDetector, False
    has_object_labels = True
    monitor = Monitor("average_precision", "average precision", 1, ".3f", lambda value: value * (1 - value), 1.0)
    plot_names = ("precision_recall",)
    record_keys = ("label", *_DECIMAL_COUNTS)
    capsule_settings = inference_settings = ("routing_iterations",)
    unsearchable_settings = ("capsule_dim", "primary_dim", "reconstruction_weight", "routing")
    unsupported_settings = (
        *("backbone", "balanced", "known_threshold", "literal_labels"),
        *("multi_label", "reconstruction_weight", "transpose"),
    )

    def require_supported(self, settings: object) -> None:
        super().require_supported(settings)
        if (routing := getattr(settings, "routing", None)) not in (None, "place"):
            raise UserError(f'routing={routing!r} does not apply to task="{self.name}". Remove it.')

    def encode_labels(
        self, labels: np.ndarray, names: list[str] | None, options: Any, source: object
    ) -> tuple[Target, np.ndarray]:
        return DetectionTarget(tuple(names or ())), labels

    def compose_splits(
        self, photographs: dict[str, list[np.ndarray]], backgrounds: Any, scale: float
    ) -> tuple[Target, ComposedSplits]:
        target = templates.Templates.from_arrays(photographs.values(), scale, backgrounds).create_target(
            list(photographs)
        )
        return target, composition.compose_splits(target)

    def count_parents(self, target: Target) -> int:
        return target.size

    def get_default_augmentation(self, target: Target, is_small_image_set: bool) -> dict[str, float]:
        """Return none, because a detector's `fit` samples its own patches."""
        return {"shift": 0.0, "pasting": 0.0}

    def get_default_schedule(self, target: Any, example_count: int) -> tuple[int, int]:
        """The number of patches grows with the cube root of the numbers of classes and of frames."""
        epochs = min(
            (20 if target.has_templates else 1.6 * example_count ** (1 / 3)) * target.size ** (1 / 3), _MAX_EPOCHS
        )
        epoch_length = batches.count_epoch_steps(example_count, 1) / batches.count_epoch_steps(1, 1)
        return batches.PATCH_BATCH_SIZE, max(round(epochs / epoch_length), _MIN_EPOCHS)

    def count_epoch_steps(self, example_count: int, batch_size: int) -> int:
        return batches.count_epoch_steps(example_count, batch_size)

    def decode_outputs(self, target: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        columns = {"label": np.array(target.names)[outputs["class_id"]].tolist()}
        for name, decimal_count in _DECIMAL_COUNTS.items():
            columns[name] = [None if np.isnan(value) else round(float(value), decimal_count) for value in outputs[name]]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def predict_frame(self, model: Any, frame: np.ndarray, check_scale: bool) -> dict[str, np.ndarray]:
        return model.detect_frame(model.validate_frame(frame, check_scale))

    def draw_outputs(self, model: Any, frame: np.ndarray, outputs: dict[str, np.ndarray]) -> Image:
        return model.draw_objects(frame, outputs)

    def draw_labels(self, schema: InputSchema, target: Any, frame: np.ndarray, labels: np.ndarray, size: int) -> Image:
        image, scale = drawing.resize_image(drawing.convert_to_image(frame, schema), size)
        return drawing.draw_objects(image, drawing.convert_labels_to_columns(labels), target, scale)

    @property
    def results_class(self) -> Any:
        from keras_capsnet.tasks.detection.evaluation.results import DetectionResults

        return DetectionResults

    @property
    def baseline_class(self) -> None:
        """No linear model finds objects."""

    def render_report(self, *args: Any) -> str:  # type: ignore[override]
        from keras_capsnet.tasks.detection.evaluation.report import render_report

        return render_report(*args)
