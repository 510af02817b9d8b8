"""Small tables and images for the tests of the data readers."""

import numpy as np
import pandas as pd
from synthetic_data import generate_glyphs

import keras_capsnet as kc

X, Y = generate_glyphs(40, 2, (8, 8, 1))
PET_NAMES = np.array(["cat", "dog"])
RNG = np.random.default_rng(0)


def create_table(row_count=40, **columns):
    """Return a two-class table with the features `size` and `mass`, plus `columns`."""
    rng, y = np.random.default_rng(0), np.arange(row_count) * 2 // row_count
    return pd.DataFrame(
        {
            "size": (rng.normal(size=row_count) + 6 * y).round(3),
            "mass": rng.normal(5e4, 1e4, row_count).round(1),
            **columns,
            "label": PET_NAMES[y],
        }
    )


def load_as_csv(table, **options):
    table.to_csv("table.csv", index=False)
    return kc.data.load("table.csv", **options)


def assert_contains_glyphs(data, expected_count=40):
    """Assert that `data` has `expected_count` examples, each an image of `X` with its label in `Y`."""
    label_by_image = {image.tobytes(): label for image, label in zip(X, Y, strict=True)}
    pairs = [
        pair for subset in data.examples.values() for pair in zip(subset.read(slice(None)), subset.labels, strict=True)
    ]
    assert len(pairs) == expected_count
    assert all(label_by_image[image.astype("uint8").tobytes()] == label for image, label in pairs)
