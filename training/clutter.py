"""Measure the `pose` preset beside other objects and on wide textured images. Writes clutter.csv.

`--data` needs cutouts/ and textures/. Trained models are kept in `--out`, so a second run only measures.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import scenes
from PIL import Image
from recording import TRAINING_DIRECTORY, write_results
from ship import replace_routing

import keras_capsnet as kc
from keras_capsnet.data import faces
from keras_capsnet.recipe import Recipe
from keras_capsnet.train import runs, train

ROUTINGS = ("place", "peak")
OBJECT_NAMES = ("wrench", "tiger", "mug", "rose", "saw")
TEXTURE_NAMES = ("brick", "rust", "skimage_gravel", "fabric", "diamondplate")
WIDE_GRID, TEST_SEED, TEST_COUNT = (256, 400), 7, 100
# The architecture for a square image with as many pixels as `WIDE_GRID`: three downsampling steps instead of two.
COARSE_ARCHITECTURE = {"stem": [[2, 3, 2]] * 3 + [[8, 5, 2], [16, 5, 2], [32, 1, 1]], "jitter": [35, 16, 0.08]}


class WideLine(scenes.Line):
    """Renders the objects of a `Line` at random positions on a larger canvas."""

    def render_canvases(self, count, grid, seed):
        """Return uint8 frames (count, *grid, 3), the class indices (count,) and the angles (count,) in degrees."""
        rng, frames, angles = np.random.default_rng(seed), [], []
        labels = rng.permutation(count) % len(self.object_names)
        sprites = list(map(self.load_sprite, self.object_names))
        paddings = [(0, grid[0]), (0, grid[1]), (0, 0)]
        textures = [np.pad(self.load_texture(name), paddings, "symmetric") for name in self.texture_names]
        for label in labels:
            texture, (top, left) = textures[rng.integers(len(textures))], rng.integers(256, size=2)
            frame = texture[top : top + grid[0], left : left + grid[1]].copy()
            angles.append(rng.uniform(-180, 180))
            layer = self._warp_sprite(sprites[label], angles[-1], rng.uniform(0.95, 1.05), rng.uniform(-0.06, 0.06, 2))
            top, left = rng.integers(np.array(grid) - self.size + 1)
            region = frame[top : top + self.size, left : left + self.size]
            region[:] = layer[..., :3] + (1 - layer[..., 3:] / 255) * region
            frames.append((frame + 2 * rng.normal(size=frame.shape)).round().clip(0, 255).astype("uint8"))
        return np.array(frames), labels, np.array(angles)


def predict_on_canvas(model, x):
    """Return the scores (N, class) and the poses (N, class, 4) of images of any one size."""
    model = model.with_canvas(*x.shape[1:3])
    return model.compute([model.output["scores"], model.output["poses"]], x)


def pad_columns(images, before, after):
    return np.pad(images, [(0, 0), (0, 0), (before, after), (0, 0)])


def evaluate_neighbors(data_directory, output_directory):
    """Yield (dataset, routing, metric, value) for the shipped weights, on faces with houses and boats beside them."""
    x, y = faces.generate(3 * TEST_COUNT, TEST_SEED)
    face, house, boat = (x[y == label] for label in range(3))
    rows = [
        np.concatenate(row, axis=2) for row in ([face, house, boat], [boat[::-1], house[::-1], np.roll(house, 1, 0)])
    ]
    layouts = {
        "house 32 pixels away": np.concatenate([face, house], axis=2),
        "house 20 pixels away": np.maximum(pad_columns(face, 0, 20), pad_columns(house, 20, 0)),
        "five other objects": np.concatenate(rows, axis=1),
    }
    shipped = runs.load_task_model(TRAINING_DIRECTORY.parent / "saved_models" / "faces")
    for routing in ROUTINGS:
        model = replace_routing(shipped, routing)
        expected = predict_on_canvas(model, face)[1][:, 0]
        for name, frames in layouts.items():
            scores, poses = (values[:, 0] for values in predict_on_canvas(model, frames))
            distances = np.hypot(*(poses - expected)[:, 1:3].T)
            yield name, routing, "face found", np.mean((scores > 0.5) & (distances < 2))
            yield name, routing, "face score, median", np.median(scores)


def evaluate_canvases(data_directory, output_directory):
    """Train on 48×48 frames, and test with `with_canvas`."""
    line, models = WideLine(data_directory, OBJECT_NAMES, TEXTURE_NAMES), {}
    for routing in ROUTINGS:
        if not (path := output_directory / f"{routing}.keras").exists():
            keras.utils.set_random_seed(0)
            model = kc.CapsNet((48, 48, 3), 5, preset="pose", routing=routing)
            model.compile()
            model.fit(*line.render_canvases(1000, (48, 48), 0)[:2], 32, 8, verbose=0)
            model.save(path)
        models[routing] = kc.load_model(path)
    zero_angles = {}
    for grid in ((48, 48), (128, 128), WIDE_GRID):
        x, y, true_angles = line.render_canvases(TEST_COUNT, grid, TEST_SEED)
        for routing, model in models.items():
            scores, poses = predict_on_canvas(model, x)
            differences = np.exp(1j * np.radians(poses[np.arange(len(y)), y, 0] - true_angles))
            # A class's zero angle is arbitrary, so it is the circular mean of the differences on the first grid.
            zeros = zero_angles.setdefault(routing, np.array([differences[y == each].mean() for each in range(5)]))
            errors, size = abs(np.angle(differences / zeros[y], deg=True)), "{}x{}".format(*grid)
            yield size, routing, "accuracy", np.mean(scores.argmax(axis=1) == y)
            yield size, routing, "angle error, median", np.median(errors)


def evaluate_files(data_directory, output_directory):
    """Train and test on wide image files, in which an object is 92 pixels across."""
    line, root = WideLine(data_directory, OBJECT_NAMES, TEXTURE_NAMES, size=128), output_directory / "files"
    for split, count, seed in () if root.exists() else (("train", 400, 0), ("test", TEST_COUNT, TEST_SEED)):
        for index, (frame, label) in enumerate(zip(*line.render_canvases(count, WIDE_GRID, seed)[:2], strict=True)):
            (directory := root / split / line.object_names[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(frame).save(directory / f"{index}.jpg", quality=95)
    for name, routing, architecture in (("files", "peak", {}), ("files, coarse", "place", COARSE_ARCHITECTURE)):
        settings = {"preset": "pose", "routing": routing, "epochs": 8, "batch_size": 16, "calibrate": False}
        recipe = Recipe(str(root)).merge_settings({**settings, "architecture": architecture})
        metrics = train(recipe, output_directory / f"{name}, {routing}")
        yield from ((name, routing, metric, metrics[metric]) for metric in ("test_accuracy", "train_seconds"))


if __name__ == "__main__":
    experiments = {"neighbors": evaluate_neighbors, "canvases": evaluate_canvases, "files": evaluate_files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=experiments, default=list(experiments))
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the datasets")
    parser.add_argument("--out", type=Path, default=Path("runs/clutter"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    keys = ("task", "dataset", "routing", "metric")
    for task in options.tasks:
        for *names, value in experiments[task](options.data, options.out):
            row = {**dict(zip(keys, (task, *names), strict=True)), "value": round(float(value), 4)}
            write_results(TRAINING_DIRECTORY / "clutter.csv", [row], keys)
