"""The sliding window of a convolution: its kernel size, strides and padding."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from keras_capsnet.ops.backend import Shape
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

Sizes = int | tuple[int, ...]


def _validate_sizes(name: str, value: int | Sequence[int]) -> Sizes:
    return (
        arguments.validate_integers(name, value)
        if isinstance(value, Sequence)
        else arguments.validate_integer(name, value)
    )


class Window(NamedTuple):
    """The validated `kernel_size`, `strides` and `padding` of a layer."""

    kernel_size: Sizes
    strides: Sizes
    padding: str

    @classmethod
    def from_arguments(cls, kernel_size: int | Sequence[int], strides: int | Sequence[int], padding: str) -> Self:
        padding = arguments.validate_choice("padding", str(padding).lower(), ("valid", "same"))
        return cls(_validate_sizes("kernel_size", kernel_size), _validate_sizes("strides", strides), padding)

    def get_axis_sizes(self, grid: Shape) -> tuple[tuple[int, ...], ...]:
        """Return `(kernel_sizes, strides)`, each with one entry for each axis of `grid`."""
        for name, sizes in (("kernel_size", self.kernel_size), ("strides", self.strides)):
            if not isinstance(sizes, int) and len(sizes) != len(grid):
                raise UserError(
                    f"{name} must have one entry for each axis of the spatial shape {tuple(grid)}; "
                    f"received {tuple(sizes)}."
                )
        return tuple(
            (sizes,) * len(grid) if isinstance(sizes, int) else tuple(sizes)
            for sizes in (self.kernel_size, self.strides)
        )

    def compute_output_grid(self, grid: Shape) -> Shape:
        """Return the spatial shape of the output for the spatial input shape `grid`."""
        kernel_sizes, strides = self.get_axis_sizes(grid)
        output_grid = tuple(
            None if size is None else (size - (kernel_size if self.padding == "valid" else 1)) // stride + 1
            for size, kernel_size, stride in zip(grid, kernel_sizes, strides, strict=True)
        )
        if any(size is not None and size < 1 for size in output_grid):
            raise UserError(
                f"The spatial shape {tuple(grid)} is too small for kernel_size={kernel_sizes}. "
                'Use larger inputs, a smaller kernel_size or padding="same".'
            )
        return output_grid
