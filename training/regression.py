"""Train regressors by the defaults on the Tecator spectra and the nuclei counts. Writes regression.csv.

Every model is scored on the same test examples: those that occur in neither training nor validation.
"""

import argparse
from pathlib import Path

import numpy as np
from recording import TRAINING_DIRECTORY, write_results
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import GridSearchCV, KFold

from keras_capsnet.evaluation import scoring
from keras_capsnet.recipe import Recipe
from keras_capsnet.train import runs, train

SOURCES = {"tecator": "tecator.npz", "nuclei": "nuclei.tar.gz"}


def predict_with_pls(data, x_test):
    """Fit partial least squares to each target, on training and validation, with 10-fold selection of components."""
    splits = [data.examples[split] for split in ("train", "validation")]
    x = np.concatenate([examples.read(slice(None)).reshape(len(examples), -1) for examples in splits]).astype(float)
    y = np.concatenate([examples.labels for examples in splits])
    folds = KFold(10, shuffle=True, random_state=0)
    search = GridSearchCV(PLSRegression(), {"n_components": range(1, 31)}, scoring="neg_mean_squared_error", cv=folds)
    return np.stack([search.fit(x, column).predict(x_test.reshape(len(x_test), -1)) for column in y.T], axis=1)


def create_rows(data, labels, outputs, **columns):
    metrics = scoring.create_results(data.target, labels, outputs).compute_target_metrics()
    return [
        {**columns, "target": name, "test_examples": len(labels)}
        | {metric: round(float(values[index]), 4) for metric, values in metrics.items()}
        for index, name in enumerate(data.target.names)
    ]


def run_experiments(name, options):
    recipe = Recipe(str(options.data / SOURCES[name]), task="regression", kind="signal" if name == "tecator" else None)
    data = recipe.load_data()
    test = data.examples["test"]
    is_unseen = ~data.seen_examples.find(test.identities)
    x, labels = test.read(is_unseen), test.labels[is_unseen]
    if data.reads.modality == "signal":
        yield create_rows(data, labels, {"value": predict_with_pls(data, x)}, data_name=name, model="pls", seed=0)
    for head in options.heads:
        for seed in options.seeds:
            directory = options.out / name / f"{head},seed={seed}"
            metrics = train(recipe.merge_settings({"head": head, "seed": seed}), directory, data, test=False)
            outputs = scoring.predict_outputs(runs.load_task_model(directory), x, is_validated=True)
            rows = create_rows(data, labels, outputs, data_name=name, model=head, seed=seed)
            yield [row | {"parameters": metrics["parameters"]} for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory that contains the datasets")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--heads", nargs="+", choices=("capsules", "cnn"), default=["capsules", "cnn"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/regression"))
    arguments = parser.parse_args()
    for source in arguments.sources:
        for result_rows in run_experiments(source, arguments):
            keys = ("data_name", "model", "target", "seed")
            write_results(TRAINING_DIRECTORY / "regression.csv", result_rows, keys)
