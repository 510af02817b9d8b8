"""The target of regression."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers.input_scaling import is_scorable
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import Target
from keras_capsnet.support import arguments
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError

_MAX_STRATA, _MIN_STRATUM_SIZE = 10, 20
_MAX_SUMMARIZED_OUTPUTS, _MAX_CAPTION_VALUES = 20, 3


@keras.saving.register_keras_serializable("keras_capsnet")
class RegressionTarget(Target):
    """The names of the numbers to predict. Labels are (N, num_outputs), or (N,) for one output."""

    task_name, names_argument = "regression", "target_names"

    def __str__(self) -> str:
        return f"{'one number' if self.size == 1 else f'{self.size:,} numbers'} for each example"

    def validate(self, y: np.ndarray) -> None:
        if y.dtype.kind not in "biuf":
            raise UserError(f"Regression targets must be numbers; received {y.ravel()[:1].tolist()[0]!r}.")
        if y.shape[1:] != (self.size,) and (y.ndim, self.size) != (1, 1):
            raise UserError(
                f"Targets of shape {y.shape} do not fit num_outputs={self.size}. Pass the shape (N, {self.size}), or "
                "change num_outputs."
            )
        if not (is_valid := is_scorable(y)).all():
            index = tuple(np.argwhere(~is_valid)[0].tolist())
            raise UserError(f"The targets hold {y[index]} at index {index}. Replace it, or drop the example.")

    def encode(self, y: Tensor) -> Tensor:
        return ops.reshape(ops.cast(y, "float32"), (-1, self.size))

    def canonicalize(self, y: np.ndarray) -> np.ndarray:
        return y.astype("float32").reshape(-1, self.size)

    def compute_strata(self, y: np.ndarray) -> np.ndarray:
        """Return quantile bins of the first output."""
        bin_count = min(max(len(y) // _MIN_STRATUM_SIZE, 1), _MAX_STRATA)
        return np.searchsorted(np.quantile(y[:, 0], np.arange(1, bin_count) / bin_count), y[:, 0])

    def get_reader_options(self) -> dict[str, Any]:
        return {} if self.has_default_names else {"label_column": ",".join(self.names)}

    def require_learnable(self, y: np.ndarray, source_name: str) -> None:
        if not np.ptp(y, axis=0).any():
            raise UserError(
                f"Every target of {source_name} is {format_list(y[0].tolist())}, so there is nothing to learn."
            )

    def convert_labels(self, y: np.ndarray, source_target: Target) -> np.ndarray:
        if set(self.names) <= set(source_target.names):
            return y[:, [source_target.names.index(name) for name in self.names]]
        is_positional = self.has_default_names or source_target.has_default_names or self.size == 1
        if not is_positional or source_target.size != self.size:
            raise UserError(
                f"The data has the targets {format_list(list(map(repr, source_target.names)))}, and the model predicts "
                f"{format_list(list(map(repr, self.names)))}. Select those with label_column (--label-column)."
            )
        return y

    def format_labels(self, y: np.ndarray) -> list[str]:
        return [", ".join(f"{value:.4g}" for value in values[:_MAX_CAPTION_VALUES]) for values in y]

    def summarize(self, labels_by_split: dict[str, np.ndarray]) -> list[str]:
        names = self.names[:_MAX_SUMMARIZED_OUTPUTS]
        width = max(map(len, ("Target", *names))) + 2
        statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "max": np.max}
        lines = [f"{'Target':{width}}{'split':12}" + "".join(f"{name:>12}" for name in statistics)]
        for index, name in enumerate(names):
            for split, y in labels_by_split.items():
                values = (function(y[:, index].astype(float)) for function in statistics.values())
                lines.append(f"{name:{width}}{split:12}" + "".join(f"{value:12.5g}" for value in values))
        return lines + [f"and {self.size - len(names):,} more targets"] * (self.size > len(names))


def create_target(num_outputs: int | Target, target_names: Sequence[Any] | None = None) -> RegressionTarget:
    """Create the target from a regressor's arguments."""
    if isinstance(num_outputs, RegressionTarget):
        target = num_outputs
    elif isinstance(num_outputs, Target):
        raise UserError(f'A regressor needs data loaded with task="regression"; received {num_outputs}.')
    else:
        target = RegressionTarget(tuple(map(str, range(arguments.validate_integer("num_outputs", num_outputs)))))
    return target if target_names is None else target.rename(target_names)


def parse_labels(labels: np.ndarray, names: list[str] | None, source: object) -> tuple[RegressionTarget, np.ndarray]:
    """Return the target and the canonical labels of a dataset. Strings, such as directory names, are parsed."""
    if labels.dtype.kind == "U":
        try:
            labels = labels.astype(float)
        except ValueError as error:
            raise UserError(
                f"Regression needs numbers, and {source} has the labels {format_list(np.unique(labels).tolist())}."
            ) from error
    size = labels[:1].size
    target = create_target(size, names if names and len(names) == size else None)
    target.validate(labels)
    return target, target.canonicalize(labels)
