"""Synthetic datasets derived from a source: overlapping pairs (MultiMNIST) and affine transforms (affNIST)."""

import json

import numpy as np
import pytest
from synthetic_data import generate_glyphs

import keras_capsnet as kc
from keras_capsnet.evaluation.scoring import create_results
from keras_capsnet.tasks.classification.target import create_target
from keras_capsnet.train import runs


def save_dataset(tmp_path, x, y):
    np.savez(tmp_path / "set.npz", x=x, y=y)
    return tmp_path / "set.npz"


def test_pairs_combine_two_classes_from_the_same_split(tmp_path):
    """Each source image has one nonzero pixel, whose value identifies the image."""
    x, y = np.zeros((100, 8, 8, 1), "uint8"), np.arange(100) % 4
    x[:, 3, 3, 0] = np.arange(100) + 1
    source_data, data = (kc.data.load(save_dataset(tmp_path, x, y), task=task) for task in (None, "overlapping"))
    assert data.input_shape == (16, 16, 1) and data.multi_label
    for split, examples in data.examples.items():
        images, source_ids = examples.read(slice(None))[..., 0], source_data.examples[split].inputs.max(axis=(1, 2, 3))
        assert (examples.labels.sum(axis=1) == 2).all() and examples.labels.max() == 1
        is_separate = np.count_nonzero(images, axis=(1, 2)) == 2
        _, rows, columns = coordinates = images[is_separate].nonzero()
        image_ids = images[is_separate][coordinates].astype(int)
        assert set(image_ids) == set(source_ids) or (split == "train" and set(image_ids) < set(source_ids))
        assert np.array_equal(
            np.sort((image_ids.reshape(-1, 2) - 1) % 4).ravel(), examples.labels[is_separate].nonzero()[1]
        )
        assert {*rows, *columns} == set(range(3, 12))  # shifts of up to ±4 pixels


def test_pair_sums_are_clipped_and_resampled_deterministically_each_epoch():
    def read_two_epochs(data):
        return [x.numpy() for x, _ in data.examples["train"].to_dataset(5400, seed=1, epochs=range(2))]

    data, same_seed_data, other_seed_data = (kc.data.load(task="overlapping", seed=seed) for seed in (0, 0, 1))
    first, second = read_two_epochs(data)
    assert first.max() == 255
    assert first.sum() != second.sum()
    assert np.array_equal(second, read_two_epochs(same_seed_data)[1])
    test_images = [dataset.examples["test"].inputs[7] for dataset in (data, same_seed_data, other_seed_data)]
    assert np.array_equal(test_images[0], test_images[1]) and not np.array_equal(test_images[0], test_images[2])


def test_affine_trains_on_shifts_and_tests_within_affnist_ranges(tmp_path):
    x = np.zeros((400, 28, 28, 1), "uint8")
    x[:, 4:24, 12:16] = 255  # an upright bar
    data = kc.data.load(save_dataset(tmp_path, x, np.arange(400) % 2), task="affine")
    train, test = (data.examples[split].read(slice(None))[..., 0] / 255 for split in ("train", "test"))
    assert train.shape[1:] == (40, 40) and (train.sum(axis=(1, 2)) == 80).all() and set(train.ravel()) == {0, 1}
    areas = test.sum(axis=(1, 2)) / 80
    assert 0.62 < areas.min() < 0.72 and 1.35 < areas.max() < 1.47  # 0.8² to 1.2²: no foreground is cropped
    assert all(edge.any() for edge in (test[:, 0], test[:, -1], test[:, :, 0], test[:, :, -1]))
    covariances = np.array([np.cov(np.indices((40, 40)).reshape(2, -1), aweights=image.ravel()) for image in test])
    shears = covariances[:, 0, 1] / covariances[:, 0, 0]
    assert 0.5 < max(shears) < 0.85 and -0.85 < min(shears) < -0.5  # (tan 20° + 0.2) × 1.2 / 0.8 at most


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.arange(400.0).reshape(40, 10), {"task": "affine"}, "needs images"),
        (np.linspace(-1, 1, 2560).reshape(40, 8, 8), {"task": "affine"}, "black is 0"),
        (np.eye(40, 64).reshape(40, 8, 8), {"task": "affine", "input_shape": (8, 8, 1)}, "no room"),
        (np.eye(40, 64).reshape(40, 8, 8), {"task": "pairs"}, "overlapping"),
    ],
)
def test_incompatible_data_is_rejected(x, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kc.data.load(save_dataset(tmp_path, x, np.arange(40) % 2), **options)


def test_ranked_accuracy_needs_no_threshold():
    scores = np.array([[0.4, 0.3, 0.1], [0.9, 0.6, 0.7], [0.9, 0.8, 0.1], [0.9, 0.8, 0.6]])
    results = create_results(create_target(3, multi_label=True), np.array([[1, 1, 0]] * 4), {"scores": scores})
    assert results.compute_run_metrics() == {
        "accuracy": 0.25,
        "ranked_accuracy": 0.75,
    }


@pytest.mark.slow
def test_run_is_evaluated_and_plotted_on_its_synthetic_dataset(run_cli, tmp_path):
    source = save_dataset(tmp_path, *generate_glyphs(200, 3, (8, 8, 1)))
    (tmp_path / "recipe.toml").write_text('task = "overlapping"\nepochs = 1')
    assert run_cli("train", source, "--recipe", "recipe.toml", "--out", "run")[0] == 0
    assert "finished" in run_cli("train", "--recipe", "run/recipe.toml", "--out", "run")[2]
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    report = json.loads(run_cli("evaluate", "run", source, "--json")[1])
    assert (report["examples"], report["ranked_accuracy"]) == (300, metrics["test_ranked_accuracy"])
    inputs = kc.data.load(source, task="overlapping").examples["test"].inputs
    figure = kc.plots.separation(runs.load_task_model("run"), inputs, count=3)
    assert [axes.images[0].get_array().shape for axes in figure.axes[3:]] == [(16, 16, 3)] * 3
