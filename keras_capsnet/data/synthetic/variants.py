"""MultiMNIST-style and affNIST-style variants of images on a black background (Sabour et al., 2017).

The `task` argument of `load` selects a variant. Each split is generated only from its own source images. Only the
random parameters are stored; pixels are rendered one batch at a time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_capsnet.data.examples import Examples, LazyArray
from keras_capsnet.ops import affine
from keras_capsnet.ops.backend import pin_to_cpu
from keras_capsnet.schema import InputSchema, Target
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import TASKS, TaskSpec, get_task
from keras_capsnet.tasks.classification.target import MultiLabelTarget

_EXAMPLES_PER_IMAGE = {"train": 1, "validation": 2, "test": 10}
_OVERLAP_MARGIN, _AFFINE_MARGIN = 4, 6

# Takes the source examples, the indices to use, the pixel value of white, and a random generator.
_SplitGenerator = Callable[[Examples, np.ndarray, float, np.random.Generator], Examples]


class DatasetVariant(NamedTuple):
    """The definition of a generated variant."""

    margin: int  # pixels added on each side
    generate_train: _SplitGenerator
    generate_held_out: _SplitGenerator
    target_class: type[Target] | None = None  # if it differs from the source's

    def get_source_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return `input_shape` without the margins."""
        *grid, channels = input_shape
        if min(grid, default=0) <= 2 * self.margin:
            raise UserError(
                f"input_shape={input_shape} leaves no room inside this task's margins of {self.margin} pixels. "
                f"Use a height and width above {2 * self.margin}."
            )
        return (*(size - 2 * self.margin for size in grid), channels)

    def convert_schema(self, schema: InputSchema) -> InputSchema:
        """Return the input schema of this variant, given that of the source."""
        if schema.modality != "image" or not schema.value_range or schema.value_range[0] != 0:
            raise UserError(
                f"task needs images whose black is 0; the inputs are {schema}, with value_range={schema.value_range}."
            )
        return schema.replace(shape=_add_margin(schema.shape, self.margin))

    def generate_splits(
        self, source_splits: dict[str, Examples], target: Target, schema: InputSchema, seed: int
    ) -> dict[str, Examples]:
        """Generate each split from its source examples. The training split is resampled in each epoch."""
        max_value, splits = (schema.value_range or (0, 1))[1], {}
        for split, source in source_splits.items():
            source = dataclasses.replace(source, labels=target.canonicalize(source.labels))
            indices = np.tile(np.arange(len(source)), _EXAMPLES_PER_IMAGE[split])
            generator = self.generate_train if split == "train" else self.generate_held_out
            sample = functools.partial(generator, source, indices, max_value)
            examples = sample(np.random.default_rng((seed, list(_EXAMPLES_PER_IMAGE).index(split))))
            splits[split] = dataclasses.replace(examples, resample=sample if split == "train" else None)
        return splits


def _generate_overlapping(
    source: Examples, indices: np.ndarray, max_value: float, rng: np.random.Generator
) -> Examples:
    """Translate two images of different classes independently, add them, and clip the sum to `max_value`."""
    classes, partners = source.labels.argmax(axis=1), indices.copy()
    if (source.labels.sum(axis=1) != 1).any() or len(set(classes)) < 2:
        raise UserError('task="overlapping" requires one label per image, and at least two classes in every split.')
    while (is_same_class := classes[partners] == classes[indices]).any():
        partners[is_same_class] = rng.integers(len(source), size=is_same_class.sum())
    first = _translate_randomly(source, indices, _OVERLAP_MARGIN, rng)
    second = _translate_randomly(source, partners, _OVERLAP_MARGIN, rng)
    inputs = LazyArray(first.shape, lambda batch: np.minimum(first[batch] + second[batch], max_value))
    return Examples(inputs, source.labels[indices] + source.labels[partners], inputs.shape[1:])


def _generate_translated(source: Examples, indices: np.ndarray, max_value: float, rng: np.random.Generator) -> Examples:
    inputs = _translate_randomly(source, indices, _AFFINE_MARGIN, rng)
    return Examples(inputs, source.labels[indices], inputs.shape[1:])


def _translate_randomly(source: Examples, indices: np.ndarray, margin: int, rng: np.random.Generator) -> LazyArray:
    """Paste each image at a random offset on a black canvas that is larger by `margin` on each side."""
    corners, (height, width, _) = rng.integers(2 * margin + 1, size=(len(indices), 2)), source.input_shape
    shape = _add_margin(source.input_shape, margin)

    def render_batch(batch: np.ndarray) -> np.ndarray:
        canvases = np.zeros((len(batch), *shape), "float32")
        for canvas, image, (top, left) in zip(canvases, source.read(indices[batch]), corners[batch], strict=True):
            canvas[top : top + height, left : left + width] = image
        return canvases

    return LazyArray((len(indices), *shape), render_batch)


def _generate_affine(source: Examples, indices: np.ndarray, max_value: float, rng: np.random.Generator) -> Examples:
    """Rotate, shear and scale within affNIST's ranges, and translate without cropping the foreground."""
    count, shape = len(indices), _add_margin(source.input_shape, _AFFINE_MARGIN)
    angles, shears = rng.uniform(-20, 20, count), rng.uniform(-0.2, 0.2, count)
    # These are sampled as (y, x).
    scales, positions = np.fliplr(rng.uniform(0.8, 1.2, (count, 2))), np.fliplr(rng.random((count, 2)))

    def render_batch(batch: np.ndarray) -> np.ndarray:
        images = source.read(indices[batch])
        create_transform = functools.partial(affine.create_transform, angles[batch], shears[batch], scales[batch])
        with pin_to_cpu():
            parameters = zip(images, ops.convert_to_numpy(create_transform().matrix), positions[batch], strict=True)
            translations = np.reshape([_compute_translation(*each) for each in parameters], (-1, 2))
            return ops.convert_to_numpy(
                affine.warp_images(images, create_transform(translations), "constant", shape[:2])
            )

    return Examples(LazyArray((count, *shape), render_batch), source.labels[indices], shape)


def _compute_translation(image: np.ndarray, matrix: np.ndarray, position: np.ndarray) -> np.ndarray:
    """Return the (x, y) that moves the transformed foreground from the top left (`position` 0) to bottom right (1)."""
    center = (np.array(image.shape[1::-1]) - 1) / 2
    is_foreground = image.any(axis=-1) | ~image.any()  # a blank image counts as all foreground
    offsets, max_offset = (np.argwhere(is_foreground.T) - center) @ matrix.T, center + _AFFINE_MARGIN
    return (1 - position) * (-max_offset - offsets.min(axis=0)) + position * (max_offset - offsets.max(axis=0))


def _add_margin(shape: tuple[int, ...], margin: int) -> tuple[int, ...]:
    height, width, channels = shape
    return height + 2 * margin, width + 2 * margin, channels


VARIANTS = {
    "overlapping": DatasetVariant(_OVERLAP_MARGIN, _generate_overlapping, _generate_overlapping, MultiLabelTarget),
    "affine": DatasetVariant(_AFFINE_MARGIN, _generate_translated, _generate_affine),
}


def get_variant(task: str | None) -> DatasetVariant | None:
    """Return the generated variant that the option `task` names, or None if it names a task."""
    return None if task is None else VARIANTS.get(arguments.validate_choice("task", task, [*TASKS, *VARIANTS]))


def resolve_task(task: str | None) -> TaskSpec:
    """Return the task for a value of the option `task`. A variant has the default task."""
    return get_task(None if get_variant(task) else task)
