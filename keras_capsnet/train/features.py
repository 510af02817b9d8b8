"""Cached features of a frozen backbone, as a dataset on which to train the head."""

import dataclasses
import functools
import hashlib
import math
from typing import Any

import keras
import numpy as np

from keras_capsnet.backbones import pretrained
from keras_capsnet.data import Augmentation, Data, Examples, batching
from keras_capsnet.recipe import Recipe
from keras_capsnet.schema import InputSchema, get_primary_name
from keras_capsnet.support import memory, progress

_BATCH_SIZE = 16


def prepare_head_training(
    recipe: Recipe, data: Data, split_names: tuple[str, ...] = ("train", "validation")
) -> tuple[Recipe, Data]:
    """Return the recipe of the head alone, and the splits in `split_names` with backbone features as their inputs.

    `recipe` must be resolved and have a backbone. The head's layers have the same names and shapes as in the full
    model.
    """
    backbone, is_named = pretrained.load_shared(str(recipe.backbone)), isinstance(data.reads, dict)
    name = get_primary_name(data.input_shape) if is_named else ""

    def get_image(structure: Any) -> Any:
        return structure[name] if is_named else structure

    def replace_image(structure: Any, value: Any) -> Any:
        return structure | {name: value} if is_named else value

    sizes = get_image(recipe.architecture)
    # The extractor includes the layers after the backbone only as far as they have no weights.
    graph = recipe.build_backbone(
        data, replace_image(recipe.architecture, sizes | ({"stem": [], "pool_size": None} if sizes["stem"] else {}))
    )
    extractor = keras.Model(get_image(graph.preprocessor.inputs), get_image(graph.stem_outputs))
    feature_shape, example_count = extractor.output_shape[1:], sum(map(len, data.examples.values()))
    byte_count = 8 * example_count * math.prod(feature_shape)
    memory.require_capacity(byte_count, f"The features of {example_count:,} examples", "Use a smaller backbone.")
    cache = _get_feature_cache(repr((backbone.digest, backbone.normalization, data.primary_schema, feature_shape)))

    def replace_with_features(examples: Examples) -> Examples:
        images = Examples(get_image(examples.inputs), examples.labels, data.primary_schema.shape)
        inputs = replace_image(examples.inputs, _extract_features(extractor, images, cache))
        return Examples(inputs, examples.labels, replace_image(examples.input_shape, feature_shape))

    examples = {split: replace_with_features(each) for split, each in data.examples.items() if split in split_names}
    values = get_image(examples["train"].inputs)
    input_schema = InputSchema.from_shape(feature_shape, value_range=(float(values.min()) - 1, float(values.max()) + 1))
    head_recipe = dataclasses.replace(
        recipe,
        backbone=pretrained.IDENTITY,
        input_shape=list(feature_shape),
        fine_tune=0,
        reconstruction_weight=0,
        augmentation=Augmentation(shift=0),
        architecture=replace_image(recipe.architecture, sizes if sizes["stem"] else sizes | {"pool_size": False}),
    )
    return head_recipe, dataclasses.replace(data, reads=replace_image(data.reads, input_schema), examples=examples)


@functools.lru_cache(1)
def _get_feature_cache(extractor_key: str) -> dict[bytes, np.ndarray]:
    """Return the features by input digest. The folds of a comparison and the trials of a search reuse them."""
    return {}


def _extract_features(extractor: keras.Model, examples: Examples, cache: dict[bytes, np.ndarray]) -> np.ndarray:
    batch_size, digests = batching.choose_batch_size(examples.input_shape, _BATCH_SIZE), []
    hint = "Reduce input_shape or use a smaller backbone."
    with (
        progress.show_bar("Computing features", len(examples)) as advance,
        memory.convert_out_of_memory_error(batch_size, hint),
    ):
        for start in range(0, len(examples), batch_size):
            batch = examples.read(slice(start, start + batch_size))
            batch_digests = [hashlib.sha256(example.tobytes()).digest() for example in batch]
            if uncached_rows := [row for row, digest in enumerate(batch_digests) if digest not in cache]:
                features = np.asarray(extractor.predict_on_batch(batch[uncached_rows]), "float32")
                cache.update(zip((batch_digests[row] for row in uncached_rows), features, strict=True))
            digests += batch_digests
            advance(len(batch))
    return np.stack([cache[digest] for digest in digests])
