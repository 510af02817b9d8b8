"""The target of detection: the classes, and the typical shape of each."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.schema import Target
from keras_capsnet.support import arguments
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.detection import objects
from keras_capsnet.tasks.detection.objects import ANGLE_PERIOD, CLASS_ID, LENGTH, WIDTH

MAX_CLASSES = 256
CELL_SIZE = 4  # the stride of the children, in downsampled pixels
PART_GRID = 16  # the parts of an object along each side of its box
DEFAULT_ASPECT_RATIO = 0.4  # of width to length, where the annotations have no width
_TYPICAL_DIAMETER, _MIN_DIAMETER = 45, 20  # in downsampled pixels
_DEFAULT_BOX = (-0.5, -0.5, 0.5, 0.5)


@keras.saving.register_keras_serializable("keras_capsnet")
@dataclass(frozen=True)
class DetectionTarget(Target):
    """The classes of objects. The first training data determines the other attributes.

    Attributes:
        lengths: The typical length of each class, in pixels.
        boxes: The (left, top, right, bottom) of each class at angle 0, from its center, as fractions of its length.
        angle_periods: For each class, 360 if it has a heading, 180 if it has an axis, and 0 if it has no angle.
        downsampling: The factor by which the network reduces a frame.
        has_templates: Whether the classes are taught by photographs.
        templates: Those photographs. A model stores what it needs of them in its weights.
    """

    lengths: tuple[float, ...] = ()
    boxes: tuple[tuple[float, ...], ...] = ()
    angle_periods: tuple[int, ...] = ()
    downsampling: int = 1
    has_templates: bool = False
    templates: Any = field(default=None, compare=False, repr=False)

    task_name, names_argument = "detection", "class_names"

    def __post_init__(self) -> None:
        if self.size > MAX_CLASSES:
            raise UserError(f"A detector has at most {MAX_CLASSES} classes; received {self.size:,}.")

    def __str__(self) -> str:
        return f"any number of objects of {self.size:,} class{'es' * (self.size > 1)} in each frame"

    def get_config(self) -> dict[str, Any]:
        names = ("lengths", "boxes", "angle_periods", "downsampling", "has_templates")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        lengths, boxes, periods = (
            tuple(config["lengths"]),
            tuple(map(tuple, config["boxes"])),
            tuple(config["angle_periods"]),
        )
        return cls(
            tuple(config[cls.names_argument]), lengths, boxes, periods, config["downsampling"], config["has_templates"]
        )

    # Geometry

    def with_geometry(self, lengths: Any, boxes: Any, angle_periods: Any, templates: Any = None) -> Self:
        """Return a copy with these shapes, and the `downsampling` that suits the network to their size."""
        lengths, boxes = np.asarray(lengths, float).round(3), np.asarray(boxes, float).round(5)
        diameters = lengths if templates is None else lengths * (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
        factor = min(round(np.exp(np.log(diameters).mean()) / _TYPICAL_DIAMETER), int(diameters.min() / _MIN_DIAMETER))
        return dataclasses.replace(
            self,
            lengths=tuple(lengths.tolist()),
            boxes=tuple(map(tuple, boxes.tolist())),
            angle_periods=tuple(map(int, angle_periods)),
            downsampling=max(factor, 1),
            has_templates=templates is not None,
            templates=templates,
        )

    def infer_geometry(self, y: np.ndarray) -> Self:
        """Return a copy with the median shape of each class in the labels `y`. An absent class takes that of all."""
        if not len(rows := objects.remove_padding(y)):
            raise UserError("The training frames have no objects.")
        by_class = [each if len(each := rows[rows[:, CLASS_ID] == index]) else rows for index in range(self.size)]
        if (length := np.median(rows[:, LENGTH])) < 2:
            raise UserError(f"The objects have a median length of {length:.3g}. Give positions and lengths in pixels.")
        periods = [each[:, ANGLE_PERIOD].max() for each in by_class]
        widths = np.array([np.median(get_widths(each) / each[:, LENGTH]) for each in by_class])
        radii = (
            np.stack([np.where(periods, 1, widths), widths], axis=1) / 2
        )  # without an angle, only a square is certain
        return self.with_geometry(
            [np.median(each[:, LENGTH]) for each in by_class], np.hstack([-radii, radii]), periods
        )

    def adapt(self, y: np.ndarray) -> Self:
        return self if self.has_templates else self.infer_geometry(y)

    @property
    def stride(self) -> int:
        """The distance between neighboring children, in the pixels of a frame."""
        return CELL_SIZE * self.downsampling

    def get_geometry(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `lengths`, `boxes` and `angle_periods` as float32 arrays. Before training they are placeholders."""
        values = (self.lengths or _TYPICAL_DIAMETER, self.boxes or _DEFAULT_BOX, self.angle_periods or 360)
        shapes = (self.size, (self.size, 4), self.size)
        return tuple(np.full(shape, each, "float32") for each, shape in zip(values, shapes, strict=True))  # type: ignore[return-value]

    def compute_parts(self) -> np.ndarray:
        """Return (2, num_classes, PART_GRID²): x and y of a grid over each box, in pixels from the center."""
        lengths, boxes, _ = self.get_geometry()
        fractions = (np.indices((PART_GRID, PART_GRID), "float32")[::-1].reshape(2, 1, -1) + 0.5) / PART_GRID
        corners = (boxes.T * lengths)[..., None]
        return corners[:2] + fractions * (corners[2:] - corners[:2])

    # Labels

    def get_reader_options(self) -> dict[str, Any]:
        return {}

    def validate(self, y: np.ndarray) -> None:
        is_object = y[..., CLASS_ID] != objects.PADDING_CLASS
        rules = {
            "finite values": np.isfinite(y).all(axis=-1),
            f"a class_id from 0 to {self.size - 1}": np.isin(y[..., CLASS_ID], range(self.size)),
            "a positive length, and no negative width": (y[..., LENGTH] > 0) & (y[..., WIDTH] >= 0),
            "an angle_period of 0, 180 or 360": np.isin(y[..., ANGLE_PERIOD], (0, 180, 360)),
        }
        for rule, is_valid in rules.items():
            for frame, index in np.argwhere(is_object & ~is_valid)[:1]:
                raise UserError(
                    f"Object {index} of frame {frame} must have {rule}; received {y[frame, index].tolist()}."
                )

    def encode(self, y: Tensor) -> Tensor:
        return ops.cast(y, "float32")

    def canonicalize(self, y: Any) -> np.ndarray:
        return objects.encode_labels(y)

    def count_classes(self, y: np.ndarray) -> np.ndarray:
        return np.bincount(objects.remove_padding(y)[:, CLASS_ID].astype(int), minlength=self.size)

    def compute_strata(self, y: np.ndarray) -> np.ndarray:
        """Return each frame's rarest class, or `size` for an empty frame."""
        class_ids, counts = y[..., CLASS_ID].astype(int) % (self.size + 1), np.append(self.count_classes(y), np.inf)
        return class_ids[np.arange(len(y)), counts[class_ids].argmin(axis=1)]

    def require_learnable(self, y: np.ndarray, source_name: str) -> None:
        if not self.count_classes(y).any():
            raise UserError(f"The training frames of {source_name} have no objects.")

    def convert_labels(self, y: np.ndarray, source_target: DetectionTarget) -> np.ndarray:
        is_positional = self.has_default_names or (
            source_target.has_default_names and not any(map(str.isdecimal, self.names))
        )
        indices = {
            name: index for index, name in enumerate(source_target.names[: self.size] if is_positional else self.names)
        }
        used = np.array(source_target.names)[source_target.count_classes(y) > 0].tolist()
        if unknown := [repr(name) for name in used if name not in indices]:
            raise UserError(
                f"The data has the classes {format_list(unknown)}, which are not among the model's classes "
                f"{format_list(list(map(repr, self.names)))}. Rename them."
            )
        y, lookup = y.copy(), [indices.get(name, 0) for name in source_target.names]
        y[..., CLASS_ID] = np.array([*lookup, objects.PADDING_CLASS])[y[..., CLASS_ID].astype(int)]
        return y

    def format_labels(self, y: np.ndarray) -> list[str]:
        counts = (zip(self.names, self.count_classes(rows), strict=True) for rows in y)
        return [", ".join(f"{count} {name}" for name, count in each if count) for each in counts]

    def summarize(self, labels_by_split: dict[str, np.ndarray]) -> list[str]:
        counts, width = list(map(self.count_classes, labels_by_split.values())), max(map(len, ("Objects", *self.names)))
        lines = [f"{'Objects':{width}}" + "".join(f"{split:>12}" for split in (*labels_by_split, "length", "angle"))]
        lengths, _, periods = self.get_geometry()
        for index, name in enumerate(self.names):
            angle = {360: "heading", 180: "axis", 0: "none"}[int(periods[index])]
            cells = "".join(f"{each[index]:12,}" for each in counts)
            lines.append(f"{name:{width}}{cells}{lengths[index]:12.0f}{angle:>12}")
        return lines


def get_widths(rows: np.ndarray) -> np.ndarray:
    """Return the width of each label, with a default for one that is unknown."""
    default_ratios = np.where(rows[..., ANGLE_PERIOD] > 0, DEFAULT_ASPECT_RATIO, 1.0)
    return np.where(rows[..., WIDTH] > 0, rows[..., WIDTH], default_ratios * rows[..., LENGTH])


def create_target(num_classes: int | Target, class_names: Sequence[Any] | None = None) -> DetectionTarget:
    """Create the target from a detector's arguments."""
    if isinstance(num_classes, DetectionTarget):
        target = num_classes
    elif isinstance(num_classes, Target):
        raise UserError(f'A detector needs data loaded with task="detection"; received {num_classes}.')
    else:
        target = DetectionTarget(tuple(map(str, range(arguments.validate_integer("num_classes", num_classes)))))
    return target if class_names is None else target.rename(class_names)
