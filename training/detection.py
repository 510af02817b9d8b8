"""Train detectors by the defaults, and score each with three routing iterations, with one, and as a center heatmap.

Writes detection.csv. `--data` is a directory of the extracted cutouts, textures, flowers, flies and pens_obb.
"""

import argparse
import shutil
from pathlib import Path

import cutout_scenes
import numpy as np
import pandas as pd
from recording import TRAINING_DIRECTORY, write_results

from keras_capsnet.evaluation import scoring
from keras_capsnet.recipe import Recipe
from keras_capsnet.tasks.detection import metrics, objects
from keras_capsnet.train import runs, train

SOURCES = ("templates", "flies", "flies_5_frames", "pens_obb")
FRAME_COUNT, TEST_SEED = 50, 10_000


def create_recipe(name, data, directory):
    """Return the recipe of a source, after writing its files to `directory` if they are derived."""
    directory.mkdir(parents=True, exist_ok=True)
    if name == "templates":
        for class_name, image in cutout_scenes.load_templates(data, "test").items():
            image.save(directory / f"{class_name}.png")
        return Recipe(str(directory), task="detection")
    if name == "flies_5_frames":
        table = pd.read_csv(data / "flies" / "train" / "objects.csv")
        files = table.file.unique()[27::54]
        for file in files:
            shutil.copy(data / "flies" / "train" / file, directory)
        table[table.file.isin(files)].to_csv(directory / "objects.csv", index=False)
        return Recipe(str(directory), task="detection", validation_share=0, test_share=0)
    return Recipe(str(data / name), task="detection")


def load_test_sets(name, data):
    """Return the frames and the labels of each condition."""
    if name != "templates":
        examples = Recipe(str(data / name.removesuffix("_5_frames"))).load_data().examples["test"]
        return {"test": (examples.read(slice(None)), examples.labels)}
    sources = cutout_scenes.load_templates(data, "test"), cutout_scenes.list_backgrounds(data, "test")
    test_sets = {}
    for condition in cutout_scenes.CONDITIONS:
        samples = [cutout_scenes.render_frame(TEST_SEED + index, *sources, condition) for index in range(FRAME_COUNT)]
        test_sets[condition] = [frame for frame, _ in samples], objects.encode_labels([rows for _, rows in samples])
    return test_sets


def get_completeness(labels, detections):
    """Return the completeness of each true object, which is 0 if it was not found."""
    is_match = metrics.match_objects(labels, detections, np)
    return (is_match * detections[..., objects.COMPLETENESS, None]).sum(axis=1)[labels[..., objects.CLASS_ID] >= 0]


def score_model(model, test_sets):
    """Yield the metrics of each condition. One threshold for all classes keeps 95% of the sound objects."""
    threshold = None
    for condition, (frames, labels) in test_sets.items():
        outputs = model.predict_frames(frames)
        values = scoring.create_results(model.target, labels, outputs).compute_run_metrics()
        completeness = get_completeness(labels, outputs["objects"])
        threshold = np.quantile(completeness, 0.05) if threshold is None else threshold
        values["rejected"] = np.mean((completeness < threshold) | (completeness == 0))
        yield {"condition": condition, **{name: value and round(float(value), 4) for name, value in values.items()}}


def run_experiment(name, head, options):
    recipe = create_recipe(name, options.data, options.out / "data" / name).merge_settings(
        {"head": head, "seed": options.seed}
    )
    directory = options.out / f"{name}-{head}-{options.seed}"
    run_metrics = train(recipe, directory, test=False)
    costs = {key: run_metrics[key] for key in ("epochs", "train_seconds", "parameters")}
    model, test_sets, rows = runs.load_task_model(directory), load_test_sets(name, options.data), []
    for iterations in (3, 1) if head == "capsules" else (0,):
        for refine in (False, True)[: 1 + model.target.has_templates]:
            model.refine = refine
            if iterations:
                model.routing_iterations = iterations
            settings = {"data": name, "head": head, "iterations": iterations, "refine": refine, "seed": options.seed}
            rows += [{**settings, **row, **costs} for row in score_model(model, test_sets)]
            if refine:  # half of an object has at most half of the score
                threshold, model.score_threshold = model.score_threshold, 0.1
                [row] = score_model(model, {"half_hidden_at_threshold_0.1": test_sets["half_hidden"]})
                rows.append({**settings, **row, "rejected": None, **costs})
                model.score_threshold = threshold
    print(pd.DataFrame(rows).to_string())
    write_results(TRAINING_DIRECTORY / "detection.csv", rows, (*settings, "condition"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs", "detection"))
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--heads", nargs="+", choices=("capsules", "cnn"), default=("capsules", "cnn"))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in options.sources:
        for head in options.heads:
            run_experiment(name, head, options)
