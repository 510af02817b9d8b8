"""Drawing objects on a frame with Pillow."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from keras_capsnet.preprocessing.array_validation import to_numpy
from keras_capsnet.schema import InputSchema
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.detection.objects import ANGLE, ANGLE_PERIOD, CLASS_ID, LENGTH, X, Y, remove_padding
from keras_capsnet.tasks.detection.target import DetectionTarget

type Columns = Mapping[str, Any]  # an array for each attribute of the objects, as `Detector.detect` returns them

_CLASS_COLORS = ("#4CC9F0", "#FFC53D", "#4ADE80", "#F0A6FF", "#FF9F5A", "#A5B4FC", "#D9F24F", "#5EEAD4")
_DARK_COLOR, _MISSING_COLOR = "#10141A", "#FF2D55"
_SUPERSAMPLING, _MAX_MASK_SIDE, _MAX_NAME_LENGTH = 4, 4096, 24


def convert_to_image(frame: Any, schema: InputSchema) -> Image.Image:
    """Return an RGB copy of a PIL image, or of an array on the scale of `schema`."""
    if isinstance(frame, Image.Image):
        return frame.convert("RGB")
    if (frame := to_numpy(frame)).ndim not in (2, 3) or not frame.size:
        raise UserError(f"image must have the shape (height, width, channels); received {frame.shape}.")
    black, white = (0, 255) if frame.dtype == "uint8" else schema.black_and_white
    frame = np.atleast_3d(frame)
    pixels = ((frame if frame.shape[2] == 3 else frame[..., 0]).astype("float32") - black) * (255 / (white - black))
    return Image.fromarray(pixels.round().clip(0, 255).astype("uint8")).convert("RGB")


def resize_image(image: Image.Image, size: int) -> tuple[Image.Image, float]:
    """Return `image` with a longer side of `size` pixels, and the scale factor."""
    scale = size / max(image.size)
    return image.resize((max(round(scale * image.width), 1), max(round(scale * image.height), 1))), scale


def convert_labels_to_columns(labels: np.ndarray) -> Columns:
    """Return the padded labels (max_objects, 7) of one frame as `draw_objects` takes them."""
    indices = {"class_id": CLASS_ID, "x": X, "y": Y, "angle": ANGLE, "length": LENGTH, "angle_period": ANGLE_PERIOD}
    return {name: remove_padding(labels)[:, index] for name, index in indices.items()}


def draw_objects(
    image: Image.Image, objects: Columns, target: DetectionTarget, scale: float = 1.0, underlay: bool = False
) -> Image.Image:
    """Return a copy of `image` with an arrow for each heading, a line for each axis, and a circle for other objects.

    Args:
        image: An RGB image.
        objects: `class_id`, `x`, `y`, `angle` and `length`. Optionally `score`, `missing_parts` and `angle_period`.
        target: The names and the geometry of the classes.
        scale: The pixels of `image` for each pixel of the objects' coordinates.
        underlay: Whether to draw wide white markers without captions, over which other markers stay visible.
    """
    image, (_, boxes, class_periods) = image.copy(), target.get_geometry()
    class_ids, angles = np.asarray(objects["class_id"], int), np.asarray(objects["angle"], float)
    periods = np.where(np.isnan(angles), 0, objects.get("angle_period", class_periods[class_ids]))
    # Points are complex numbers, with the imaginary axis downward.
    centers = scale * (np.asarray(objects["x"], float) + 1j * np.asarray(objects["y"], float))
    headings = scale * np.asarray(objects["length"], float) * np.exp(-1j * np.radians(np.nan_to_num(angles)))
    if not len(class_ids):
        return image
    stroke = max(min(max(image.size) / 260, float(np.median(np.abs(headings))) / 22), 1.4)
    colors = ["white" if underlay else _CLASS_COLORS[index % len(_CLASS_COLORS)] for index in class_ids]
    for index, missing_parts in enumerate(objects.get("missing_parts", ())):
        _tint_parts(image, centers[index], headings[index], boxes[class_ids[index]], missing_parts)
    for center, heading, period, color in zip(centers, headings, periods, colors, strict=True):
        _draw_marker(image, center, heading, period, color, stroke, padding=0.7 * stroke * underlay)
    font, occupied = ImageFont.load_default(round(max(5.2 * stroke, 10))), Image.new("1", image.size)
    for index in () if underlay else range(len(class_ids)):
        name = " ".join(target.names[class_ids[index]].split())
        text = name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 3]}..."
        text += f"  {objects['score'][index]:.2f}" if "score" in objects else ""
        heights = (_get_corners(boxes[class_ids[index]]) * headings[index]).imag
        top, bottom = centers[index].imag + heights.min() - stroke, centers[index].imag + heights.max() + stroke
        _draw_caption(image, occupied, text, font, centers[index].real, top, bottom, colors[index])
    return image


def _get_corners(box: np.ndarray) -> np.ndarray:
    return box[[0, 2, 2, 0]] + 1j * box[[1, 1, 3, 3]]


def _find_region(image: Image.Image, center: complex, radius: float) -> tuple[complex, tuple[int, int]] | None:
    """Return the top left corner and the size of the part of `image` within `radius` of `center`, if there is one."""
    left, top = (max(math.floor(value - radius), 0) for value in (center.real, center.imag))
    right, bottom = np.minimum(np.ceil([center.real + radius, center.imag + radius]).astype(int), image.size).tolist()
    return (complex(left, top), (right - left, bottom - top)) if right > left and bottom > top else None


def _tint_parts(image: Image.Image, center: complex, heading: complex, box: np.ndarray, missing: np.ndarray) -> None:
    opacity = 165 * np.clip(2 * np.asarray(missing) - 0.5, 0, 1)
    if not opacity.any() or not (
        region := _find_region(image, center, np.abs(_get_corners(box) * heading).max() * 1.2)
    ):
        return
    origin, size = region
    # The affine map from a pixel of the region to a cell of the map, which has a border of one transparent cell.
    columns = np.array([1, 1j, origin - center]) / heading - [0, 0, complex(*box[:2])]
    matrix = np.array([columns.real, columns.imag]) * (opacity.shape[::-1] / (box[2:] - box[:2]))[:, None] + [0, 0, 1]
    mask = Image.fromarray(np.pad(opacity, 1).astype("uint8"))
    mask = mask.transform(size, Image.Transform.AFFINE, matrix.ravel().tolist(), Image.Resampling.BILINEAR)
    image.paste(_MISSING_COLOR, (int(origin.real), int(origin.imag)), mask)


def _draw_marker(
    image: Image.Image, center: complex, heading: complex, period: float, color: str, stroke: float, padding: float
) -> None:
    """Draw a marker with a dark outline. Pillow does not antialias shapes, so each is a supersampled mask."""
    length = abs(heading)
    if not length or not (region := _find_region(image, center, length / 2 + 5 * stroke)):
        return
    (origin, size), direction = region, heading / length
    factor = max(min(_SUPERSAMPLING, _MAX_MASK_SIDE // max(size)), 1)
    tail, tip, head_length = center - heading / 2, center + heading / 2, min(4.5 * stroke, length / 3)
    head = [tip - direction * head_length * offset for offset in (0, 1 + 0.45j, 0.8, 1 - 0.45j)]

    def to_mask(point: complex) -> tuple[float, float]:
        return (point - origin).real * factor, (point - origin).imag * factor

    for fill, margin, opacity in ((_DARK_COLOR, padding + 0.45 * stroke, 150), (color, padding, 255)):
        draw = ImageDraw.Draw(mask := Image.new("L", (size[0] * factor, size[1] * factor)))
        radius = (stroke / 2 + margin) * factor
        segments = [(tail, head[2] if period == 360 else tip, radius)] if period else []
        if period == 360:
            draw.polygon(list(map(to_mask, head)), opacity)
            segments += [(head[index - 1], head[index], (margin + stroke / 8) * factor) for index in range(len(head))]
        elif not period:
            draw.circle(to_mask(center), length / 2 * factor + radius, outline=opacity, width=round(2 * radius))
        for start, end, half_width in [*segments, (center, center, radius + 0.7 * stroke * factor)]:
            draw.line([to_mask(start), to_mask(end)], opacity, round(2 * half_width))
            for point in (start, end):
                draw.circle(to_mask(point), half_width, opacity)
        image.paste(fill, (int(origin.real), int(origin.imag)), mask.reduce(factor))


def _draw_caption(
    image: Image.Image, occupied: Image.Image, text: str, font: Any, x: float, top: float, bottom: float, color: str
) -> None:
    """Draw `text` on a rounded rectangle above `top` or below `bottom`, unless other captions have `occupied` both."""
    width, height = round(font.getlength(text) + 0.8 * font.size), round(1.4 * font.size)
    left = max(min(round(x - width / 2), image.width - width), 0)
    candidates = (top - height, bottom, top - 2 * height - 1, bottom + height + 1)
    for preferred_y in sorted(candidates, key=lambda y: not 0 <= y <= image.height - height):
        y = max(min(round(preferred_y), image.height - height), 0)
        if not occupied.crop(rectangle := (left, y, left + width, y + height)).getbbox():
            break
    else:
        return
    occupied.paste(1, rectangle)
    mask = Image.new("L", (width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, mask.width - 1, mask.height - 1), 0.3 * mask.height, 230)
    image.paste(color, (left, y), mask.reduce(_SUPERSAMPLING))
    ImageDraw.Draw(image).text((left + width / 2, y + height / 2), text, _DARK_COLOR, font, "mm")
