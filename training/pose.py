"""Train a recipe in recipes/pose/, and record its metrics on rotated, translated and scrambled images.

python training/pose.py training/recipes/pose/mnist.toml --data DIRECTORY --heads capsules cnn --examples 100 1000
"""

import argparse
from pathlib import Path

import numpy as np
from keras import ops
from recording import write_results

import keras_capsnet as kc
from keras_capsnet.data import faces
from keras_capsnet.ops import affine
from keras_capsnet.recipe import Recipe
from keras_capsnet.train import runs, train

MAX_POSE_EXAMPLES = 2000
SUBSET_EPOCH_LENGTH = 20_000  # a training subset is repeated to this many examples, and trained for one epoch


def rotate_images(images, degrees):
    """Rotate counterclockwise. As for the recorded results, a pixel whose source is outside the image is zero."""
    transform = affine.create_transform(rotation=degrees)
    is_inside = affine.warp_images(np.ones_like(images[..., :1]), transform) > 1 - 1e-5
    return ops.convert_to_numpy(ops.where(is_inside, affine.warp_images(images, transform), 0.0))


def rotate_randomly(images, seed):
    return rotate_images(images, np.random.default_rng(seed).uniform(0, 360, len(images)))


def load_splits(name, data_directory):
    """Return the class names, and (inputs, labels) for each split."""
    if name == "faces":
        sizes = {"train": 6000, "validation": 600, "test": 3000}
        return faces.CLASS_NAMES, {
            split: faces.generate(size, seed) for seed, (split, size) in enumerate(sizes.items())
        }
    data = kc.data.load(data_directory / name.removesuffix("_turned"))
    splits = {split: (examples.read(slice(None)), examples.labels) for split, examples in data.examples.items()}
    if name.endswith("_turned"):  # each digit has one random angle
        (x, y), (validation_inputs, labels) = sample_balanced_subset(splits["train"], 12_000), splits["validation"]
        splits |= {"train": (rotate_randomly(x, 1), y), "validation": (rotate_randomly(validation_inputs, 2), labels)}
    return data.class_names, splits


def sample_balanced_subset(split, count):
    """Return up to `count` random examples, equally many per class."""
    (x, y), order = split, np.random.default_rng(0).permutation(len(split[1]))
    indices = np.concatenate([order[y[order] == label][: count // (y.max() + 1)] for label in np.unique(y)])
    return x[indices], y[indices]


def compute_pose_metrics(model, name, x, y):
    scores = model.predict(x, 128, verbose=0)
    measured = {"parameters": model.count_params(), "accuracy": np.mean(scores.argmax(axis=1) == y)}
    if name == "eurosat":  # satellite tiles already have arbitrary orientations
        return measured
    degrees = np.random.default_rng(3).uniform(0, 360, len(x))
    rotated_scores = model.predict(rotated := rotate_images(x, degrees), 128, verbose=0)
    measured["any_angle"] = np.mean(rotated_scores.argmax(axis=1) == y)
    if name.startswith("mnist"):
        measured["with_9_as_6"] = np.mean(np.where(y == 9, 6, y) == np.r_[:9, 6][rotated_scores.argmax(axis=1)])
    if name == "faces":
        scrambled = rotate_randomly(faces.jumbled(1000, seed=3), 4)
        scrambled_lengths = model.predict(scrambled, 128, verbose=0)[:, 0]
        measured |= {"face_length": np.median(rotated_scores[y == 0, 0]), "jumble_length": np.median(scrambled_lengths)}
        measured["jumbles_rejected"] = np.mean(scrambled_lengths < np.percentile(rotated_scores[y == 0, 0], 5))
    if "poses" not in model.output:
        return measured
    x, y, rotated, degrees, scores = (array[:MAX_POSE_EXAMPLES] for array in (x, y, rotated, degrees, scores))
    upright_pose, rotated_90_scores = model.pose(x, y), model.predict(np.rot90(x, axes=(1, 2)), 128, verbose=0)
    measured["quarter_turn_change"] = np.abs(rotated_90_scores - scores).max()
    measured["turn_error"] = np.median(
        np.abs((model.pose(rotated, y)["angle"] - upright_pose["angle"] - degrees + 180) % 360 - 180)
    )
    image_size = x.shape[1]
    corners = np.random.default_rng(5).integers(image_size + 1, size=(len(x), 2))
    large_canvas_model = model.with_canvas(2 * image_size, 2 * image_size)
    translated = np.array(
        [
            np.pad(image, [(top, image_size - top), (left, image_size - left), (0, 0)])
            for image, (top, left) in zip(x, corners, strict=True)
        ]
    )
    translated_pose = large_canvas_model.pose(translated, y)
    is_correct = large_canvas_model.predict(translated, verbose=0).argmax(axis=1) == y
    measured["wide_points_lost"] = 100 * (np.mean(scores.argmax(axis=1) == y) - is_correct.mean())
    measured["shift_error"] = np.median(
        np.hypot(
            translated_pose["y"] - upright_pose["y"] - corners[:, 0],
            translated_pose["x"] - upright_pose["x"] - corners[:, 1],
        )
    )
    return measured


def run_experiment(recipe_path, head, routing, seed, example_count, names, splits, output_directory):
    recipe = Recipe.read(recipe_path)
    routing = routing if head == "capsules" and recipe.preset == "pose" else ""
    run_directory = output_directory / recipe_path.stem / f"{routing or head},examples={example_count},seed={seed}"
    overrides = {"head": head, "seed": seed, "data": str(run_directory.parent / f"{example_count}.npz")}
    if routing:
        overrides["routing"] = routing
    if example_count != "all":
        (x, y) = sample_balanced_subset(splits["train"], example_count)
        indices = np.arange(SUBSET_EPOCH_LENGTH) % example_count
        splits = {**splits, "train": (x[indices], y[indices])}
        overrides |= {"epochs": 1, "batch_size": 32}
    run_directory.parent.mkdir(parents=True, exist_ok=True)
    splits = {
        **splits,
        "validation": tuple(array[:: 1 if example_count == "all" else 50] for array in splits["validation"]),
    }
    np.savez(
        overrides["data"],
        **{f"{axis}_{split}": array for split, pair in splits.items() for axis, array in zip("xy", pair, strict=True)},
    )
    metrics = train(recipe.merge_settings({**overrides, "class_names": list(names)}), run_directory, test=False)
    measured = compute_pose_metrics(runs.load_task_model(run_directory), recipe.data, *splits["test"])
    measured = {name: value if name == "parameters" else float(f"{value:.4g}") for name, value in measured.items()}
    cost = {name: metrics[name] for name in ("epochs", "train_seconds")}
    return {"head": head, "routing": routing, "examples": example_count, "seed": seed, **measured, **cost}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--heads", nargs="+", choices=("capsules", "cnn"), default=["capsules"])
    parser.add_argument("--routing", choices=("peak", "place"), default="peak", help="for a recipe of the pose preset")
    parser.add_argument("--examples", type=int, nargs="+", default=["all"], help="sizes of the training subsets")
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the datasets")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    options = parser.parse_args()
    source = load_splits(Recipe.read(options.recipe).data, options.data)
    for example_count in options.examples:
        for head in options.heads:
            for seed in options.seeds:
                row = run_experiment(options.recipe, head, options.routing, seed, example_count, *source, options.out)
                write_results(options.recipe.with_suffix(".csv"), [row], keys=("head", "routing", "examples", "seed"))
