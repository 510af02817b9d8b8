"""The interface through which data loading, training, searching, comparing and reporting use a task."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from keras_capsnet.schema import InputSchema, Target
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.task import Task

if TYPE_CHECKING:
    from PIL.Image import Image

    from keras_capsnet.evaluation.baseline import Baseline
    from keras_capsnet.evaluation.results import Results

type ComposedSplits = dict[str, tuple[list[np.ndarray], np.ndarray]]  # uint8 images and their labels, by split


@dataclass(frozen=True)
class Monitor:
    """The metric by which the best epoch and the best trial are chosen.

    Attributes:
        name: Its name in the logs of `fit`, and the suffix of its keys in `metrics.json`.
        title: Its name in a sentence.
        sign: 1 if a higher value is better, and otherwise -1.
        value_format: The format specification of a value.
        estimate_variance: Returns the variance of one example's term of the metric, from the metric's value.
        step: The smallest change in that term.
    """

    name: str
    title: str
    sign: int
    value_format: str
    estimate_variance: Callable[[float], float]
    step: float = 0.0

    @property
    def log_key(self) -> str:
        return f"val_{self.name}"

    @property
    def validation_key(self) -> str:
        return f"validation_{self.name}"

    @property
    def test_key(self) -> str:
        return f"test_{self.name}"


class TaskSpec(abc.ABC):
    """Everything about a task that is not a method of its model or its target.

    A model needs only Keras, NumPy and SciPy. So a method that needs more imports its module when it is called.

    Attributes:
        name: The value of `--task`.
        capsule_model: The model with capsules.
        twin_model: The CNN of the same cost.
        monitor: The metric to optimize.
        has_numeric_labels: Whether readers parse labels as numbers, and not as names.
        has_object_labels: Whether examples are frames of any size, with annotated objects. `fit` then samples its own
            batches from them.
        plot_names: The keys of `Results.plot_comparison`.
        record_keys: The keys of the records of `decode_outputs`, if an input can have no record.
        capsule_settings: The recipe settings that are arguments of `capsule_model` alone.
        inference_settings: Those of them that do not affect the trained weights or their calibration.
        unsearchable_settings: The settings that `tune` offers, but that the task's models ignore.
        unsupported_settings: The recipe settings and reader options that must stay unset.
    """

    name: ClassVar[str]
    capsule_model: ClassVar[Any]
    twin_model: ClassVar[Any]
    monitor: ClassVar[Monitor]
    has_numeric_labels: ClassVar[bool]
    has_object_labels: ClassVar[bool] = False
    plot_names: ClassVar[tuple[str, ...]]
    record_keys: ClassVar[tuple[str, ...]] = ()
    capsule_settings: ClassVar[tuple[str, ...]] = ("routing", "routing_iterations")
    inference_settings: ClassVar[tuple[str, ...]] = ()
    unsearchable_settings: ClassVar[tuple[str, ...]] = ()
    unsupported_settings: ClassVar[tuple[str, ...]] = ()

    def require_supported(self, settings: object) -> None:
        """Raise a `UserError` if a recipe or reader options set one of `unsupported_settings`."""
        for name in self.unsupported_settings:
            if value := getattr(settings, name, None):
                raise UserError(f'{name}={value!r} does not apply to task="{self.name}". Remove it.')

    @abc.abstractmethod
    def encode_labels(
        self, labels: np.ndarray, names: list[str] | None, options: Any, source: object
    ) -> tuple[Target, np.ndarray]:
        """Infer the target of a dataset, and return it with the labels in its canonical encoding.

        Args:
            labels: The labels as a reader returns them, (N,) or (N, k).
            names: The names of their values or columns, if the source has any.
            options: The `ReaderOptions`.
            source: The name of the source, for error messages.
        """

    @abc.abstractmethod
    def count_parents(self, target: Any) -> int:
        """Return the number of output capsules, on which a preset's sizes depend."""

    @abc.abstractmethod
    def get_default_augmentation(self, target: Any, is_small_image_set: bool) -> dict[str, float]:
        """Return the `shift` and the mixing settings of a recipe that leaves them unset."""

    def get_default_schedule(self, target: Any, example_count: int) -> tuple[int, int] | None:
        """Return the default batch size and number of epochs, unless the general rule applies."""
        return None

    def count_epoch_steps(self, example_count: int, batch_size: int) -> int:
        return math.ceil(example_count / batch_size)

    def compose_splits(
        self, photographs: dict[str, list[np.ndarray]], backgrounds: Any, scale: float
    ) -> tuple[Target, ComposedSplits]:
        """Return the target and the examples of a source of templates, under `has_object_labels`."""
        raise NotImplementedError

    def balance_dataset(self, dataset: Any, labels: np.ndarray, target: Any) -> Any:
        """Return `dataset` with the sample weights of the setting `balanced`, unless that is unsupported."""
        raise NotImplementedError

    def get_calibration_options(self, recipe: Any) -> dict[str, Any]:
        """Return the keyword arguments of the model's `calibrate` that follow from a resolved recipe."""
        return {}

    def validate_folds(self, target: Any, training_labels: Sequence[np.ndarray], source_name: str) -> None:  # noqa: B027
        """Raise a `UserError`, or warn, if the training labels of a cross-validation fold are insufficient."""

    @abc.abstractmethod
    def decode_outputs(self, target: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        """Return the records that `predict` prints: one for each example, or all those of one `predict_frame`."""

    def predict_frame(self, model: Any, frame: np.ndarray, check_scale: bool) -> dict[str, np.ndarray]:
        """Validate one frame and return its outputs, for a model whose input has a `variable_size`."""
        raise NotImplementedError

    def draw_outputs(self, model: Any, frame: np.ndarray, outputs: dict[str, np.ndarray]) -> Image:
        """Return the image that `predict --out` writes for the result of `predict_frame`."""
        raise NotImplementedError

    def draw_labels(self, schema: InputSchema, target: Any, frame: np.ndarray, labels: np.ndarray, size: int) -> Image:
        """Return a frame with its labels and a longer side of `size` pixels, under `has_object_labels`."""
        raise NotImplementedError

    @property
    @abc.abstractmethod
    def results_class(self) -> type[Results]:
        """The class that evaluates inference outputs against labels."""

    @property
    @abc.abstractmethod
    def baseline_class(self) -> type[Baseline] | None:
        """The linear model of a comparison, if the task has one."""

    @abc.abstractmethod
    def render_report(
        self,
        model: Task,
        x: Any,
        y: Any,
        history: Mapping[str, Sequence[float]] | None,
        about: str,
        summary: dict[str, Any] | None,
    ) -> str:
        """Return the HTML of the report. `summary` is that of `Results` for all examples, if `x` is a sample."""
