"""Measure when `known`, `angle_confidence` and `angle_error` can be trusted. Writes production.csv.

`--data` needs cutouts/, textures/, mnist/ and fashion_mnist/. The method was chosen on other objects, textures and
seeds, and on the training splits. Trained models are kept in `--out`, so a second run only calibrates and measures.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import scenes
from recording import TRAINING_DIRECTORY, write_results
from unknown import load_split_arrays

import keras_capsnet as kc
from keras_capsnet.data import faces
from keras_capsnet.evaluation.scoring import predict_outputs

# The objects and the texture of each line. The last object is the rare class: 25 among 1,225, of which 10% calibrate.
LINES = (
    (("cello", "pineapple", "toolbox", "pig", "rooster"), "wood"),
    ((scenes.RING, "trumpet", "elephant", "pitcher_small", "hornet"), "cobblestone"),
)
TRAINING_COUNTS, CALIBRATION_COUNTS, TEST_COUNT = [270] * 4 + [22], [30] * 4 + [3], 60
WRONG_ANGLE = 20


def load_or_train(path, x, y, preset, epochs, batch_size, seed):
    if not path.exists():
        keras.utils.set_random_seed(seed)
        model = kc.CapsNet(x.shape[1:], int(y.max()) + 1, preset=preset, routing="place" if preset == "pose" else None)
        model.compile()
        model.fit(x, y, batch_size, epochs, verbose=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return kc.load_model(path)


def render_split(line, counts, seed, **options):
    """Return frames, class indices and angles, with `counts` frames of each class."""
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    x, angles = line.render([line.object_names[index] for index in y], seed, **options)
    return x, y, angles


def evaluate_line(model, line, seed):
    """Yield (figure, value). Defects and angles are measured on the objects that have an angle."""
    counts = [TEST_COUNT] * len(line.object_names)
    x, y, true_angles = render_split(line, counts, seed)
    has_angle, outputs = np.array(line.object_names)[y] != scenes.RING, predict_outputs(model, x)
    is_correct = outputs["scores"].argmax(axis=1) == y
    yield "accuracy", is_correct.mean()
    yield "worst class not known", max(np.mean(~outputs["known"][is_correct & (y == each)]) for each in set(y))
    rare = predict_outputs(model, render_split(line, [0, 0, 0, 0, 300], seed + 1)[0])
    yield "rare class not known", np.mean(~rare["known"][rare["scores"].argmax(axis=1) == 4])

    changed = {"brightness +2": np.minimum(x, 253) + 2, "JPEG 75": scenes.compress_jpeg(x, 75)}
    changed |= {f"noise {std}": render_split(line, counts, seed, noise=std)[0] for std in (1, 3)}
    changed |= {f"size {scale}": render_split(line, counts, seed, scale=scale)[0] for scale in (0.85, 1.2)}
    for name, frames in changed.items():
        yield f"{name} known", predict_outputs(model, frames)["known"].mean()

    # A class's zero angle is arbitrary, so it is the circular mean of the differences on other frames.
    frames, labels, angles = render_split(line, counts, seed + 2)
    differences = np.exp(1j * np.radians(model.pose(frames, labels)["angle"] - angles))
    true_angles += [np.angle(differences[labels == label].mean(), deg=True) for label in y]
    results = {"intact": outputs}
    results |= {
        name: predict_outputs(model, render_split(line, counts, seed, defect=name)[0]) for name in scenes.DEFECTS
    }
    wrong_confidences = []
    for name, result in results.items():
        result = {key: values[has_angle] for key, values in result.items()}
        errors = abs((result["angle"] - true_angles[has_angle] + 180) % 360 - 180)
        yield f"{name} not known", np.mean(~result["known"])
        yield f"{name} confident", np.mean(result["angle_confidence"] >= 0.5)
        yield f"{name} error, 90th percentile", np.percentile(errors, 90)
        if "angle_error" in result:
            yield f"{name} within angle_error", np.mean(errors <= result["angle_error"])
            yield f"{name} angle_error, median", np.median(result["angle_error"])
        if name in ("hidden", "covered"):
            wrong_confidences += list(result["angle_confidence"][errors > WRONG_ANGLE])
    yield "occluded with a wrong angle, confident", np.mean(np.array(wrong_confidences) >= 0.5)
    for name in (scenes.RING, scenes.EMPTY):
        yield f"{name} confident", np.mean(model.pose(line.render([name] * 100, seed)[0])["angle_confidence"] >= 0.5)


def evaluate_lines(data_directory, output_directory):
    for seed, (object_names, texture_name) in enumerate(LINES):
        line = scenes.Line(data_directory, object_names, (texture_name,))
        x, y, _ = render_split(line, TRAINING_COUNTS, 100 + seed)
        model = load_or_train(output_directory / f"{texture_name}.keras", x, y, "pose", 14, 32, seed)
        model.calibrate(*render_split(line, CALIBRATION_COUNTS, 200 + seed)[:2])
        yield from ((texture_name, seed, *result) for result in evaluate_line(model, line, 300 + 10 * seed))


def evaluate_digits(data_directory, output_directory):
    """Test the shipped model as it is, and a briefly trained `compact` that is calibrated on 2,000 images."""
    splits, (digits, _) = (
        load_split_arrays(data_directory / "fashion_mnist"),
        load_split_arrays(data_directory / "mnist")["test"],
    )
    training_set = (array[:30_000] for array in splits["train"])
    compact = load_or_train(output_directory / "fashion_mnist.keras", *training_set, "compact", 3, 128, 0)
    compact.calibrate(*(array[-2000:] for array in splits["train"]))
    shipped = kc.load_model(TRAINING_DIRECTORY.parent / "saved_models" / "fashion_mnist" / "model.keras")
    for name, model in {"shipped": shipped, "compact": compact}.items():
        yield name, 0, "digits known", np.mean(model.familiarity(digits[:3000]) >= 0.01)
        yield name, 0, "clothes not known", np.mean(model.familiarity(splits["test"][0][:3000]) < 0.01)


def evaluate_faces(data_directory, output_directory):
    for seed in (101, 102, 103):
        x, y = faces.generate(6000, seed)
        model = load_or_train(output_directory / f"faces_{seed}.keras", x, y, "compact", 4, 64, seed)
        model.calibrate(*faces.generate(2000, seed + 100))
        x, y = faces.generate(3000, seed + 200)
        for name, images in {"faces": x[y == 0], "scrambled faces": faces.jumbled(1000, seed + 300)}.items():
            yield "compact", seed, f"{name} below 0.05", np.mean(model.familiarity(images) < 0.05)


if __name__ == "__main__":
    experiments = {"lines": evaluate_lines, "digits": evaluate_digits, "faces": evaluate_faces}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=experiments, default=list(experiments))
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the datasets")
    parser.add_argument("--out", type=Path, default=Path("runs/production"))
    options = parser.parse_args()
    for task in options.tasks:
        for model_name, seed, figure, value in experiments[task](options.data, options.out):
            row = {"task": task, "model": model_name, "figure": figure, "seed": seed, "value": round(float(value), 4)}
            write_results(TRAINING_DIRECTORY / "production.csv", [row], keys=("task", "figure", "model", "seed"))
