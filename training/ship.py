"""Save a model to saved_models/ without its optimizer, and export it there as the next SavedModel version.

Pass a finished run with --run. Otherwise the recipe `name` is trained, with 2,000 examples held out for calibration.
With --recalibrate, the shipped model keeps its weights, and is calibrated again on the examples that it held out.
With --routing as well, it first switches to another routing that has the same weights.
"""

import argparse
from pathlib import Path

from pose import load_splits
from recording import TRAINING_DIRECTORY

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe
from keras_capsnet.train import runs, train

CALIBRATION_FRACTION = 2_000 / 60_000
EPOCH_MULTIPLIER = 4 / 3  # compensates for the held-out examples


def load_recipe(name, data_directory):
    recipe = Recipe.read(TRAINING_DIRECTORY / "recipes" / f"{name}.toml")
    overrides = {
        "data": str(data_directory / recipe.data),
        "validation_share": CALIBRATION_FRACTION,
        "epochs": round(EPOCH_MULTIPLIER * recipe.epochs),
    }
    return recipe.merge_settings(overrides)


def train_recipe(name, data_directory, run_directory):
    print(f"Test accuracy: {train(load_recipe(name, data_directory), run_directory)['test_accuracy']:.2%}")
    return run_directory


def replace_routing(model, routing):
    copy = model.from_config({**model.get_config(), "routing": routing})
    copy.set_weights(model.get_weights())
    copy.origin, copy.seen_examples = model.origin, model.seen_examples
    return copy


def recalibrate_model(model, name, data_directory):
    if name == "faces":
        model.calibrate(*load_splits(name, data_directory)[1]["validation"])
        return
    recipe = load_recipe(name, data_directory)
    data = recipe.load_data()
    options = recipe.task_spec.get_calibration_options(recipe.resolve_defaults(data))
    model.calibrate(data.examples["validation"].read(slice(None)), data.examples["validation"].labels, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="name of the directory in saved_models/")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--run", type=Path)
    source.add_argument("--recalibrate", action="store_true")
    parser.add_argument("--routing", help="with --recalibrate, the name of the new routing")
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the dataset")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    options = parser.parse_args()
    if options.routing and not options.recalibrate:
        parser.error("--routing requires --recalibrate")
    model_directory = TRAINING_DIRECTORY.parent / "saved_models" / options.name
    if options.recalibrate:
        model = runs.load_task_model(model_directory)
        model = replace_routing(model, options.routing) if options.routing else model
        recalibrate_model(model, options.name, options.data)
    else:
        run_directory = options.run or train_recipe(options.name, options.data, options.out / options.name)
        model = runs.load_task_model(run_directory)
    model_directory.mkdir(exist_ok=True)
    model.save(model_directory / runs.MODEL_FILE)  # replaces the tracked file, which `runs.save_model` would refuse
    print(kc.export_saved_model(model, model_directory))
