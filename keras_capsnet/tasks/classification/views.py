"""The features of a classifier's calibration examples and of their views: copies that count as the same input."""

import dataclasses
import enum
import itertools
import zlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.calibration import perturbations
from keras_capsnet.calibration.calibrator import Arrays, collect_examples
from keras_capsnet.schema import count_examples, list_inputs, map_inputs, take_examples
from keras_capsnet.tasks.classification import features

# A few examples of each class are retained for extra views, so that a rare class and a small set are covered too.
_RETAINED_COUNT, _RETAINED_CLASS_COUNT_RANGE = 160, (4, 48)
_EQUIVARIANT_VIEW_COUNT, _ROTATED_VIEW_COUNT, _OCCLUDED_VIEW_COUNT = 7, 3, 6
_MIN_EQUIVARIANT_ZOOM = 0.25  # a `pose` model that trains with any zoom recognizes objects over this range
_GEOMETRIC_SETTINGS = ("shift", "rotation", "zoom", "flip")
_CHUNK_VALUES = 2**22


class ViewType(enum.IntEnum):
    """Every view has imperceptible changes. The last two types measure the error of an angle."""

    ORIGINAL = 0
    EQUIVALENT = 1  # has no other change
    AUGMENTED = 2
    ROTATED = 3
    OCCLUDED = 4


class ViewCollector:
    """Computes the rows on which a `ClassCalibration` is fitted.

    Args:
        model: The classifier.
        augmentation: The `Augmentation` of its training data, or None.
    """

    def __init__(self, model: Any, augmentation: Any) -> None:
        self._model, self._schemas = model, model.reads
        self._tensors = features.get_feature_tensors(model)
        self._function = model.create_function(
            self._tensors | {key: model.output[key] for key in {"poses"} & {*model.output}}
        )
        has_grid = not isinstance(self._schemas, dict) and self._schemas.grid
        is_geometric = augmentation and any(getattr(augmentation, name) for name in _GEOMETRIC_SETTINGS)
        self._augmentation = dataclasses.replace(augmentation, erasing=0) if is_geometric and has_grid else None
        self._jitter = None if isinstance(self._schemas, dict) else model.architecture.jitter
        if is_equivariant := model.feature_extractor.is_equivariant:
            _, shift, zoom = self._jitter or (0, 0, 0)
            self._jitter = 45 if "poses" in model.output else 180, shift, zoom  # 90° rotations change no capsule length
        has_images = any(len(schema.grid) > 1 for schema in list_inputs(self._schemas))
        is_augmented = bool(self._jitter or self._augmentation)
        self._views = [ViewType.EQUIVALENT] * has_images + [ViewType.AUGMENTED] * is_augmented
        self._extra_views = self._views + [ViewType.AUGMENTED] * _EQUIVARIANT_VIEW_COUNT * is_equivariant
        if "poses" in model.output:
            self._extra_views += [ViewType.ROTATED] * _ROTATED_VIEW_COUNT + [ViewType.OCCLUDED] * _OCCLUDED_VIEW_COUNT
        self._retained: dict[int, dict[int, tuple[Any, Arrays]]] = {}  # (inputs, row) by class and example

    def collect_rows(self, batches: Iterable[tuple[Any, Any]]) -> Arrays:
        """Return arrays with one row for each original and each view of validated `batches`.

        Besides the features they are `labels` (multi-hot), `examples` (a checksum of the original) and `view_types`.
        A model with poses adds `poses`, whose angles are relative to the view's rotation.
        """
        feature_size = sum(tensor.shape[1] for tensor in self._tensors.values())
        sample = collect_examples(batches, self._compute_examples, feature_size)
        tables = [{name: values.reshape(-1, *values.shape[2:]) for name, values in sample.items()}]
        retained = [item for _, items in sorted(self._retained.items()) for _, item in sorted(items.items())]
        if retained:
            inputs, originals = (
                keras.tree.map_structure(lambda *items: np.array(items), *each) for each in zip(*retained, strict=True)
            )
            is_sampled = np.isin(originals["examples"], tables[0]["examples"])
            tables.append({name: values[~is_sampled] for name, values in originals.items()})
            tables += [
                self._compute_views(inputs, originals, *view) for view in enumerate(self._extra_views, len(self._views))
            ]
        return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}

    def _compute_examples(self, inputs: Any, labels: np.ndarray) -> Arrays:
        """Return arrays (N, view, ...) for the originals and their views."""
        count = count_examples(inputs)
        contents = (
            b"".join(each[index].astype("float32").tobytes() for each in list_inputs(inputs)) for index in range(count)
        )
        originals = self._model.map_batches(self._function, inputs) | {
            "labels": ops.convert_to_numpy(self._model.target.encode(labels)),
            "examples": np.array([zlib.crc32(content) for content in contents]),
            "view_types": np.full(count, ViewType.ORIGINAL),
        }
        tables = [originals]
        tables += [self._compute_views(inputs, originals, *view) for view in enumerate(self._views)]
        if self._extra_views:
            self._retain_examples(inputs, originals)
        return {name: np.stack([table[name] for table in tables], axis=1) for name in originals}

    def _retain_examples(self, inputs: Any, originals: Arrays) -> None:
        """Keep the inputs with the lowest checksums in each predicted class."""
        max_count = np.clip(_RETAINED_COUNT // self._model.num_classes, *_RETAINED_CLASS_COUNT_RANGE)
        for index, example in enumerate(originals["examples"].tolist()):
            items = self._retained.setdefault(int(originals["scores"][index].argmax()), {})
            if len(items) < max_count or example < max(items):
                items[example] = keras.tree.map_structure(
                    lambda values, index=index: values[index].copy(), (inputs, originals)
                )
            if len(items) > max_count:
                del items[max(items)]

    def _compute_views(self, inputs: Any, originals: Arrays, view_index: int, view_type: ViewType) -> Arrays:
        count, results = count_examples(inputs), []
        for chunk in itertools.batched(
            range(count), max(_CHUNK_VALUES // self._model.preprocessor.input_size, 1), strict=False
        ):
            indices = np.array(chunk)
            rows = {name: originals[name][indices] for name in originals.keys() & {"examples", "scores", "poses"}}
            generators = [np.random.default_rng([example, view_index]) for example in rows["examples"]]
            views = map_inputs(lambda values: values.astype("float32"), take_examples(inputs, indices))
            views, rotations = self._transform_geometry(views, rows, view_type, generators)

            def change_input(values: np.ndarray, schema: Any, generators: Any = generators) -> np.ndarray:
                return (
                    perturbations.change_imperceptibly(values, schema, generators) if len(schema.grid) > 1 else values
                )

            results.append(self._model.map_batches(self._function, map_inputs(change_input, views, self._schemas)))
            if "poses" in rows:
                results[-1]["poses"][..., 0] -= rotations[:, None]
        views = {name: np.concatenate([result[name] for result in results]) for name in results[0]}
        return originals | views | {"view_types": np.full(count, view_type)}

    def _transform_geometry(
        self, inputs: Any, rows: Arrays, view_type: ViewType, generators: perturbations.Generators
    ) -> tuple[Any, np.ndarray]:
        """Return the transformed inputs, and the rotations (N,) of the model's own jitter."""
        rotations = np.zeros(len(generators))
        if self._jitter and view_type != ViewType.EQUIVALENT:
            degrees, shift, zoom = self._jitter
            if zoom and view_type == ViewType.AUGMENTED and self._model.feature_extractor.is_equivariant:
                zoom = max(zoom, _MIN_EQUIVARIANT_ZOOM)
            centers = np.tile(inputs.shape[2:0:-1], (len(inputs), 1)) / 2
            if "poses" in rows:
                centers = rows["poses"][np.arange(len(inputs)), rows["scores"].argmax(axis=1), 1:3]
            radius = features.OBJECT_RADIUS * features.get_cell_size(self._model) if "poses" in rows else 0
            if view_type == ViewType.OCCLUDED:
                inputs = perturbations.occlude_randomly(inputs, centers, radius, generators)
            inputs, rotations = perturbations.warp_randomly(inputs, (degrees, shift, zoom), centers, radius, generators)
        if self._augmentation and view_type == ViewType.AUGMENTED:
            from keras_capsnet.preprocessing.augmentation import TRANSFORM_UNIFORM_COUNT  # needs TensorFlow

            # The jitter has shifted the inputs already, and a second shift would crop objects near the border.
            augmentation = dataclasses.replace(self._augmentation, shift=0) if self._jitter else self._augmentation
            uniforms = np.array([rng.random(TRANSFORM_UNIFORM_COUNT, "float32") for rng in generators])
            inputs = np.asarray(augmentation(inputs, uniforms))
        return inputs, rotations
