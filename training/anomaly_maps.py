"""Measure whether `kc.explain.out_of_place` marks the moved parts of scrambled faces, and nothing in intact ones.

python training/anomaly_maps.py [--model saved_models/faces/model.keras] [--count 20] [--seed 100]
"""

import argparse
import collections

import numpy as np

import keras_capsnet as kc
from keras_capsnet.data.synthetic import faces
from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.explain.anomalies import diagnose

FACE = faces.TEMPLATES[0]


def generate_scrambled_face(rng: np.random.Generator, distance: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a face with one part moved by `distance` pixels, or with permuted parts, and the moved parts' mask."""
    while True:
        order, positions = rng.permutation(len(FACE)), np.array([complex(part.x, part.y) for part in FACE])
        if distance is None:  # the two eyes are interchangeable
            positions, is_valid = positions[order], order[2] != 2 and order[3] != 3
            moved_indices = [index for index in range(len(FACE)) if max(index, order[index]) > 1]
        else:
            positions[order[0]] += distance * np.exp(2j * np.pi * rng.random())
            moved_indices, is_valid = [order[0]], not faces._has_overlap(FACE, positions) and abs(positions).max() < 10
        if is_valid:
            break
    parts = [part._replace(x=point.real, y=point.imag) for part, point in zip(FACE, positions, strict=True)]
    unmoved = [part._replace(x=1000) if index in moved_indices else part for index, part in enumerate(parts)]
    seed = rng.integers(2**31)
    image, remainder = (faces._render_object(tuple(each), np.random.default_rng(seed)) for each in (parts, unmoved))
    return image, (image > remainder)[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="saved_models/faces/model.keras")
    parser.add_argument("--count", type=int, default=20, help="the number of images of each kind")
    parser.add_argument("--seed", type=int, default=100)
    options = parser.parse_args()
    model, rng = kc.load_model(options.model), np.random.default_rng(options.seed)
    intact = faces.generate(100 * options.count, options.seed)[0]
    intact = intact[np.argsort(model.familiarity(intact))[: options.count]]
    image_sets = {"least familiar 1% of intact images": [(image, np.zeros((32, 32), bool)) for image in intact]}
    for name, distance in {"one part moved by 4 pixels": 4, "by 6 pixels": 6, "permuted parts": None}.items():
        image_sets[name] = [generate_scrambled_face(rng, distance) for _ in range(options.count)]
    for name, pairs in image_sets.items():
        images, masks = map(np.array, zip(*pairs, strict=True))
        outcomes: collections.Counter[str] = collections.Counter()
        for diagnosis, mask in zip(diagnose(adapt_model(model, images), images), masks, strict=True):
            is_peak = diagnosis.anomaly_map == diagnosis.anomaly_map.max()
            outcome = "on a moved part" if mask[is_peak].mean() > 0.4 else "on another part"
            outcomes[f"{outcome if diagnosis.anomaly_map.any() else 'no mark'} ({diagnosis.cause})"] += 1
        print(f"{name}: {dict(outcomes.most_common())}", flush=True)


if __name__ == "__main__":
    main()
