"""The modality and the axis order of an array, from its shape and dtype. An ambiguous shape is an error."""

import math

import numpy as np

from keras_capsnet.support.errors import UserError

type Shape = tuple[int, ...]

MIN_SIGNAL_LENGTH = 32  # a shorter row is a table
_MAX_COLOR_CHANNELS, _MAX_IMAGE_CHANNELS = 4, 16
_MIN_IMAGE_SIDE = 8


def remove_unit_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1) or (1,)


def infer_shape(inputs: np.ndarray, modality: str | None, named_modality: str | None, source: object) -> Shape:
    """Return the channels-last shape of one of `inputs` (N, ...). Its rank gives the modality.

    Args:
        inputs: The examples as they are stored.
        modality: The modality, if an option or the file format fixes it.
        named_modality: The modality that the array's name suggests. It decides between plausible ones.
        source: The name of the source, for error messages.

    Raises:
        UserError: If there is no such shape, or several. The message has the option that selects each.
    """
    stored, sizes = inputs.shape[1:], remove_unit_axes(inputs.shape[1:])
    modalities = [modality] if modality else _list_plausible_modalities(inputs)
    if named_modality in modalities and len(sizes) < 3:
        modalities = [str(named_modality)]
    readings = {name: shapes for name in modalities if (shapes := _list_shapes(sizes, name))}
    if [len(shapes) for shapes in readings.values()] == [1]:
        return next(iter(readings.values()))[0]
    if not readings:
        raise UserError(
            f"The examples of {source}, of shape {stored}, are not {modalities[0]}s. Set input_shape (--input-shape) "
            "to their shape with the channels last."
        )
    choices = [
        f'kind="{name}" (--kind {name}) for the shape {shape}'
        if len(shapes) == 1
        else f"input_shape={shape} (--input-shape {'x'.join(map(str, shape))}) for {name}s of {shape[-1]} channels"
        for name, shapes in readings.items()
        for shape in shapes
    ]
    raise UserError(f"The examples of {source}, of shape {stored}, have several readings. Set {'; or '.join(choices)}.")


def _list_plausible_modalities(inputs: np.ndarray) -> list[str]:
    sizes = remove_unit_axes(inputs.shape[1:])
    has_channel_axis, is_bytes = len(sizes) < inputs.ndim - 1, inputs.dtype in ("uint8", "bool")
    match sizes:
        case [_] if has_channel_axis:
            return ["signal"]
        case [width]:
            # These are the widths of the flattened sets of digits. Codes, such as genotypes, have few levels.
            if (width == 28**2 or (width == 8**2 and is_bytes)) and len(np.unique(inputs[:64])) > 16:
                return ["image"]
            return ["table"] if width < MIN_SIGNAL_LENGTH else ["table", "signal", "image"]
        case [first, second]:
            if _is_picture(first, second, is_bytes):
                return ["image"]
            is_narrow = min(sizes) < _MIN_IMAGE_SIDE or (min(sizes) <= 16 and max(sizes) >= 8 * min(sizes))
            return ["signal"] if is_narrow else ["signal", "image"]
        case [first, middle, last] if not has_channel_axis and not first == middle == last:
            is_channels_last = last <= min(first, middle, _MAX_IMAGE_CHANNELS) and (
                _is_picture(first, middle, is_bytes or last == 3) or (is_bytes and last == 3)
            )
            is_channels_first = first <= _MAX_COLOR_CHANNELS and _is_picture(middle, last, is_bytes or first == 3)
            return ["image"] if is_channels_last or is_channels_first else ["image", "volume"]
    return ["volume"]


def _is_picture(height: int, width: int, has_pixel_type: bool) -> bool:
    """Return whether a grid has the proportions of a picture, and not those of channels by time steps."""
    short_side, long_side = sorted((height, width))
    return long_side <= short_side * (1 if short_side < _MIN_IMAGE_SIDE else 4 if has_pixel_type else 1.5)


def _list_shapes(sizes: Shape, modality: str) -> list[Shape]:
    """Return the channels-last shapes that an example without unit axes can have as `modality`."""
    channels_moved = (*sizes[1:], sizes[0])
    match modality, sizes:
        case "table", _:
            return [(math.prod(sizes),)]
        case ("signal", [_]) | ("image", [_, _]) | ("volume", [_, _, _]):
            return [(*sizes, 1)]
        case "signal", [first, second]:
            return [sizes] if first >= second else [channels_moved] if second >= 2 * first else [sizes, channels_moved]
        case "image", [width] if math.isqrt(width) ** 2 == width:
            return [(math.isqrt(width), math.isqrt(width), 1)]
        case ("image", [first, _, last]) | ("volume", [first, _, _, last]):
            if len(set(sizes[:-1])) == 1 or last <= _MAX_COLOR_CHANNELS:
                return [sizes]
            if len(set(sizes[1:])) == 1 or first <= _MAX_COLOR_CHANNELS:
                return [channels_moved]
            return [sizes] if last <= min(*sizes, _MAX_IMAGE_CHANNELS) else [sizes, channels_moved]
    return []
