"""The schema of one model input."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

MODALITY_RANKS = {"table": 1, "signal": 2, "image": 3, "volume": 4}
LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], "float32")  # ITU-R BT.601, as in Pillow
_WHITE_LEVELS = (1.0, 255.0, 65535.0)  # of normalized, 8-bit and 16-bit pixels


@dataclass(frozen=True)
class InputSchema:
    """Describes one input of a model. A reader or the first `fit` infers it, and it is saved with the model.

    `model.reads` and `data.reads` are instances. A model accepts one in place of `input_shape`.

    Attributes:
        modality: "table", "signal", "image" or "volume".
        shape: The shape of one example: `(columns,)` for a table, and otherwise `(*grid, channels)`.
        value_range: The minimum and maximum, if all values share one scale.
        columns: The names of a table's columns or a signal's channels, if they have any.
        means: The mean of each column or channel, if each has its own scale.
        stds: The standard deviation of each column or channel, likewise.
        padded: Whether signals may be shorter than `shape`, and are then padded with zeros that the model masks.
        pixel_range: The values to which black and white in an image file map. By default see `black_and_white`.
        short_side: If set, image files keep their aspect ratio and are resized so that their shorter side has this
            many pixels. Otherwise they are stretched to `shape`.
        categories: The categories of each categorical column of a table, by column name. In an array, a string
            category is its index, and a numeric one is itself.
        impute: Whether a table may hold NaN, which stands for the column's training mean or for no category.
        indicators: The indices of the numeric columns whose being NaN is a feature.
        sample_rate: The samples per second of the audio files that a signal is read from.
        variable_size: Whether images are taken at their own height and width. `shape` is then a typical one.

    Examples:
        >>> InputSchema.from_shape((28, 28, 1), value_range=(20, 62)).black_and_white
        (0.0, 255.0)
    """

    modality: str
    shape: tuple[int, ...]
    value_range: tuple[float, float] | None = None
    columns: tuple[str, ...] | None = None
    means: tuple[float, ...] | None = None
    stds: tuple[float, ...] | None = None
    padded: bool = False
    pixel_range: tuple[float, float] | None = None
    short_side: float | None = None
    categories: dict[str, tuple[Any, ...]] | None = field(default=None, hash=False)
    impute: bool = False
    indicators: tuple[int, ...] = ()
    sample_rate: int | None = None
    variable_size: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Sequence | np.ndarray) and not isinstance(value, str):
                object.__setattr__(self, name, tuple(np.asarray(value).tolist()))
        if self.categories:
            object.__setattr__(self, "categories", {name: tuple(each) for name, each in self.categories.items()})
        rank = MODALITY_RANKS[arguments.validate_choice("modality", self.modality, MODALITY_RANKS)]
        if len(self.shape) != rank:
            raise UserError(f"One {self.modality} input has {rank} axes; received the shape {self.shape}.")

    @classmethod
    def from_shape(cls, shape: InputSchema | Sequence[int], **overrides: Any) -> InputSchema:
        """Create a schema from a shape, whose rank gives the modality, or from another schema.

        Args:
            shape: The shape of one example, or a schema.
            **overrides: Attributes to set. Those that are None are ignored.

        Returns:
            The schema.

        Raises:
            UserError: If the shape has more than four axes, or `pixel_range` is given for another input than images.
        """
        if isinstance(shape, InputSchema):
            schema = shape
        else:
            sizes = arguments.validate_integers("input_shape", shape)
            if len(sizes) > len(MODALITY_RANKS):
                raise UserError(
                    "input_shape must be (columns,), (length, channels), (height, width, channels) or "
                    f"(depth, height, width, channels), without a batch axis; received {sizes}."
                )
            schema = cls(list(MODALITY_RANKS)[len(sizes) - 1], sizes)
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if "pixel_range" in overrides and schema.modality != "image":
            raise UserError(f"pixel_range applies to images, and the inputs are {schema}. Remove it.")
        if "value_range" in overrides and schema.impute:
            raise UserError("value_range does not apply to a table with categories or missing values. Remove it.")
        if "value_range" in overrides:
            schema = schema.replace(means=None, stds=None)
        return schema.replace(**overrides)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these attributes changed."""
        return dataclasses.replace(self, **changes)

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        if self.modality == "table":
            return f"a table of {self.shape[0]:,} columns"
        *grid, channels = self.shape
        qualifier = "any size, typically " if self.variable_size else "up to " * self.padded
        size = f"{qualifier}{'×'.join(map(str, grid))}{' steps' * (self.modality == 'signal')}"
        return f"{self.modality}s of {size}, in {channels} channel{'s' * (channels > 1)}"

    @property
    def size(self) -> int:
        """The number of values in one example."""
        return math.prod(self.shape)

    @property
    def tensor_shape(self) -> tuple[int | None, ...]:
        """The shape of one example in the model's input tensor, with None for an axis of variable size."""
        return (None, None, self.shape[-1]) if self.variable_size else self.shape

    @property
    def grid(self) -> tuple[int, ...]:
        """The sizes of the spatial or temporal axes. A table has none."""
        return self.shape[:-1]

    @property
    def column_categories(self) -> list[tuple[Any, ...]]:
        """The categories of each column of a table. A numeric column has none."""
        return [(self.categories or {}).get(name, ()) for name in self.columns or map(str, range(self.shape[-1]))]

    @property
    def accepts_image_files(self) -> bool:
        """Whether the input is a grayscale or RGB image."""
        return self.modality == "image" and self.shape[-1] in (1, 3)

    @property
    def black_and_white(self) -> tuple[float, float]:
        """The values of black and white in an image file, such that a file equals the array that it was saved from.

        Non-negative values are taken for 8-bit, 16-bit or normalized pixels, however dark the images are.
        """
        if self.pixel_range:
            return self.pixel_range
        low, high = self.value_range or (0.0, 1.0)
        if low < 0:
            return (-1.0, 1.0) if -1 <= low < -0.5 and high <= 1 else (low, high)
        return 0.0, next((white for white in _WHITE_LEVELS if high <= white * 1.001), high)

    def resolve_shape(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        """Return the shape in which the model takes an example of a matching `shape`."""
        return (*shape[:2], self.shape[-1]) if self.variable_size else self.shape

    def matches_shape(self, shape: tuple[int, ...]) -> bool:
        """Return whether `shape` is that of one example, with or without a trailing axis of size 1."""
        if self.variable_size:
            return len(shape) > 1 and 0 not in shape and (shape[2:] or (1,)) == self.shape[2:]
        return self.shape in (shape, (*shape, 1)) or (self.modality == "table" and shape == (*self.shape, 1))

    def from_pixels(self, pixels: Any) -> Any:
        """Map an array or tensor of float32 pixels from 0–255 to the scale of the input."""
        black, white = self.black_and_white
        return pixels * ((white - black) / 255) + black

    def infer_metadata(self, x: Any) -> Self:
        """Return a copy with what the type of the data `x` shows: a data frame's column names, or a bit depth."""
        if self.modality == "table" and hasattr(x, "columns"):
            return self.replace(columns=self.columns or tuple(map(str, x.columns)))
        if self.modality == "image" and not self.pixel_range and str(getattr(x, "dtype", "")) == "uint16":
            return self.replace(pixel_range=(0.0, _WHITE_LEVELS[-1]))
        return self
