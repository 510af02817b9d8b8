"""A synthetic part-whole dataset: faces, houses and boats built from shared parts, and scrambled faces."""

from typing import NamedTuple

import numpy as np

from keras_capsnet.support import arguments

CLASS_NAMES = ("face", "house", "boat")
SIZE = 32
_MAX_PART_RADIUS = 10  # the distance from the center of a face within which a part stays inside the image


class ObjectPart(NamedTuple):
    """A part and its pose in the coordinate frame of its object, in pixels, with y pointing down."""

    shape: str
    x: float
    y: float
    degrees: float = 0


# The classes share their part types, so no single part identifies a class.
TEMPLATES = (
    (ObjectPart("dot", -5, -6), ObjectPart("dot", 5, -6), ObjectPart("triangle", 0, 0), ObjectPart("bar", 0, 7)),
    (ObjectPart("triangle", 0, -7), ObjectPart("bar", -5, 2, 90), ObjectPart("bar", 5, 2, 90), ObjectPart("dot", 0, 5)),
    (
        ObjectPart("triangle", 4, -5, 90),
        ObjectPart("bar", -1, -2, 90),
        ObjectPart("bar", -4, 6),
        ObjectPart("bar", 5, 6),
    ),
)


def generate(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Generate a class-balanced sample of faces, houses and boats, each with a random position, rotation and scale.

    Args:
        count: The number of images.
        seed: The random seed. Defaults to 0.

    Returns:
        uint8 images (count, 32, 32, 1), and their indices (count,) into `CLASS_NAMES`.

    Raises:
        UserError: If `count` is not a positive integer.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(arguments.validate_integer("count", count)) % len(TEMPLATES)
    return np.array([_render_object(TEMPLATES[label], rng) for label in labels]), labels


def jumbled(count: int, seed: int = 0, distance: float | None = None) -> np.ndarray:
    """Generate jumbled (scrambled) faces: out-of-distribution images with the parts of a face in a wrong arrangement.

    Args:
        count: The number of images.
        seed: The random seed. Defaults to 0.
        distance: If set, two parts are displaced by this many pixels, from 0.1 to 8, and no parts overlap. Defaults to
            None, which permutes the four part positions so that both the nose and the mouth move.

    Returns:
        uint8 images (count, 32, 32, 1).

    Raises:
        UserError: If `count` is not a positive integer, or `distance` is out of range.
    """
    rng, face = np.random.default_rng(seed), TEMPLATES[0]
    distance = None if distance is None else arguments.validate_number("distance", distance, min_value=0.1, max_value=8)
    images: list[np.ndarray] = []
    while len(images) < arguments.validate_integer("count", count):
        order, positions = rng.permutation(len(face)), np.array([complex(part.x, part.y) for part in face])
        if distance is None:
            positions, is_valid = positions[order], order[2] != 2 and order[3] != 3
        else:
            positions[order[:2]] += distance * np.exp(2j * np.pi * rng.random(2))
            is_valid = not _has_overlap(face, positions) and np.abs(positions).max() < _MAX_PART_RADIUS
        if is_valid:
            parts = (part._replace(x=point.real, y=point.imag) for part, point in zip(face, positions, strict=True))
            images.append(_render_object(tuple(parts), rng))
    return np.array(images)


def _has_overlap(parts: tuple[ObjectPart, ...], positions: np.ndarray) -> bool:
    axis = np.arange(-SIZE, SIZE) / 2
    points = axis + 1j * axis[:, None]
    masks = [
        _compute_signed_distance(part.shape, points - position) < 0.5
        for part, position in zip(parts, positions, strict=True)
    ]
    return bool(np.sum(masks, axis=0).max() >= 2)


def _render_object(parts: tuple[ObjectPart, ...], rng: np.random.Generator) -> np.ndarray:
    """Render `parts` with a random pose. Points are complex numbers, so a pose is one product and one sum."""
    scale, angle, shift = rng.uniform(0.8, 1.15), rng.uniform(-np.pi / 4, np.pi / 4), complex(*rng.uniform(-3, 3, 2))
    axis = np.arange(SIZE) - (SIZE - 1) / 2
    points = (axis + 1j * axis[:, None] - shift) / (scale * np.exp(1j * angle))
    distances = []
    for part in parts:
        jitter = complex(*rng.normal(0, 0.3, 2))
        local_points = (points - complex(part.x, part.y) - jitter) / 1j ** (part.degrees / 90)
        distances.append(_compute_signed_distance(part.shape, local_points))
    return (255 * np.clip(0.5 - scale * np.min(distances, axis=0), 0, 1)).astype("uint8")[..., None]


def _compute_signed_distance(shape: str, points: np.ndarray) -> np.ndarray:
    """Return the distance from each point to the boundary of a part at the origin, negative inside it."""
    if shape == "dot":
        return np.abs(points) - 1.8
    if shape == "bar":
        return np.maximum(np.abs(points.real) - 4, np.abs(points.imag) - 0.9)
    return np.maximum(points.imag, np.abs(points.real) * np.sqrt(3) / 2 - points.imag / 2) - 1.7
