"""Classification as the commands see it."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_capsnet.calibration.out_of_distribution import FAMILIARITY_THRESHOLD
from keras_capsnet.schema import Target
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.classification import label_encoding
from keras_capsnet.tasks.classification.capsnet import CapsNet
from keras_capsnet.tasks.classification.classifier import POSE_KEYS
from keras_capsnet.tasks.classification.convnet import ConvNet
from keras_capsnet.tasks.classification.target import ClassTarget
from keras_capsnet.tasks.spec import Monitor, TaskSpec


class ClassificationSpec(TaskSpec):
    name, capsule_model, twin_model, has_numeric_labels = "classification", CapsNet, ConvNet, False
    monitor = Monitor("accuracy", "accuracy", 1, ".2%", lambda accuracy: accuracy * (1 - accuracy), step=1)
    plot_names = ("roc", "precision_recall", "calibration")
    capsule_settings = (*TaskSpec.capsule_settings, "reconstruction_weight")

    def encode_labels(
        self, labels: np.ndarray, names: list[str] | None, options: Any, source: object
    ) -> tuple[Target, np.ndarray]:
        return label_encoding.encode_labels(labels, names, options, source)

    def count_parents(self, target: ClassTarget) -> int:
        return target.size

    def get_default_augmentation(self, target: ClassTarget, is_small_image_set: bool) -> dict[str, float]:
        """Mix the examples of a small image set, by mixup alone if it has two classes.

        Two classes often mean that a finding is present or absent. CutMix weights labels by area, so it mislabels an
        image whenever its box adds or hides the finding. Mixup scales every region by the weight of its label.
        """
        if not is_small_image_set or target.multi_label:
            return {"shift": 0.07, "pasting": 0.0}
        pasting = 0.5 if target.size > 2 else 0.0
        return {"shift": 0.07, "pasting": pasting, "mixup": 1 - pasting, "mixing_epoch_fraction": 0.75}

    def balance_dataset(self, dataset: Any, labels: np.ndarray, target: ClassTarget) -> Any:
        """Give each class the same total weight. An example of several classes gets the mean of their weights."""
        import tensorflow as tf

        counts = target.count_classes(labels)
        class_weights = (counts.mean() / np.maximum(counts, 1)).astype("float32")

        def add_weights(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
            multi_hot = target.encode(y)
            label_count = tf.reduce_sum(multi_hot, axis=1)
            return x, y, tf.where(label_count > 0, tf.reduce_sum(multi_hot * class_weights, axis=1) / label_count, 1.0)

        return dataset.map(tf.autograph.experimental.do_not_convert(add_weights))

    def get_calibration_options(self, recipe: Any) -> dict[str, Any]:
        is_augmented = recipe.fine_tune or not recipe.backbone  # a frozen backbone's features are cached
        return {
            "known_threshold": recipe.known_threshold or FAMILIARITY_THRESHOLD,
            "augmentation": recipe.augmentation if is_augmented else None,
        }

    def validate_folds(self, target: ClassTarget, training_labels: Sequence[np.ndarray], source_name: str) -> None:
        counts = np.array(list(map(target.count_classes, training_labels)))
        if np.count_nonzero(counts, axis=1).min() < 2:
            raise UserError(f"A fold of {source_name} would train on one class. Each class needs several groups.")
        if untrained := [repr(name) for name, count in zip(target.names, counts.min(axis=0), strict=True) if not count]:
            warnings.warn(
                f"One fold has all examples of {format_list(untrained)}, so no model can predict them correctly.",
                stacklevel=2,
            )

    def decode_outputs(self, target: ClassTarget, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        scores, names = outputs["scores"], np.array(target.names)
        per_class = {"score": scores if target.multi_label else scores.max(axis=1)}
        per_class |= {name: outputs[name] for name in ("probability", *POSE_KEYS, "angle_error") if name in outputs}
        per_class = {name: values.astype(float).round(6) for name, values in per_class.items()}
        records = []
        for index, is_predicted in enumerate(target.find_predicted(scores)):
            selection = (index, is_predicted) if target.multi_label else index
            label = names[is_predicted].tolist()
            record = {"label": label if target.multi_label else label[0]}
            record |= {name: values[selection].tolist() for name, values in per_class.items()}
            if "known" in outputs:
                record["familiarity"] = round(float(outputs["familiarity"][index]), 6)
                record["known"] = bool(outputs["known"][index])
            records.append(record)
        return records

    @property
    def results_class(self) -> Any:
        from keras_capsnet.tasks.classification.evaluation.results import ClassificationResults

        return ClassificationResults

    @property
    def baseline_class(self) -> Any:
        from keras_capsnet.tasks.classification.evaluation.baseline import LogisticBaseline

        return LogisticBaseline

    def render_report(self, *args: Any) -> str:  # type: ignore[override]
        from keras_capsnet.tasks.classification.evaluation.report import render_report

        return render_report(*args)
