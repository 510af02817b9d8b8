"""Mixup, the mixing schedule, and the default augmentation of small image datasets."""

import numpy as np
import pytest
from synthetic_data import generate_glyphs

import keras_capsnet as kc
from keras_capsnet.recipe import Recipe
from keras_capsnet.train.manifest import RunConflictError, RunRequest
from keras_capsnet.tuning.plan import apply_candidate

pytestmark = pytest.mark.usefixtures("empty_working_directory")

# Values of (pasting, mixup, mixing_epoch_fraction).
NO_MIXING, CUTMIX_ONLY, TWO_CLASS_DEFAULT, MULTI_CLASS_DEFAULT = (0, 0, 1), (0.5, 0, 1), (0, 1, 0.75), (0.5, 0.5, 0.75)


def read_batches(epochs, shape=(8, 8, 1), shard=slice(None), **settings):
    """Return one batch for each epoch, of 300 inputs whose values all equal their class index."""
    y = np.arange(300) % 3
    examples = kc.data.Examples(np.multiply.outer(y, np.ones(shape, "float32")), y, shape)
    augmentation = kc.data.Augmentation(shift=0, **settings)
    return list(
        examples.to_dataset(300, seed=0, epochs=epochs, augmentation=augmentation, shard=shard).as_numpy_iterator()
    )


def create_recipe(class_count=2, shape=(8, 8, 1), **settings):
    x, y = generate_glyphs(60, class_count, (8, 8, 1))
    np.savez("data.npz", x=x.reshape(-1, *shape), y=y)
    return Recipe("data.npz").merge_settings(settings)


def get_mixing(recipe):
    return recipe.augmentation.pasting, recipe.augmentation.mixup, recipe.augmentation.mixing_epoch_fraction


def create_format_6_manifest(recipe):
    """Return the manifest that version 0.7.0 stored for `recipe`, whose default was CutMix."""
    stored = RunRequest(recipe).resolve_manifest(None).as_dict()
    stored["recipe"]["augmentation"]["pasting"] = 0.5
    for settings in (stored["asked"], stored["recipe"]):
        for name in ("mixup", "mixing_epoch_fraction"):
            settings["augmentation"].pop(name, None)
    return stored


@pytest.mark.parametrize("shape", [(40, 2), (20, 12, 3), (6, 6, 6, 1)])
def test_mixup_weights_every_input_value_and_the_label_equally(shape):
    [(x, labels)] = read_batches(range(1), shape, mixup=0.6)
    np.testing.assert_allclose(x, np.multiply.outer(labels @ np.arange(3), np.ones(shape)), atol=1e-6)
    np.testing.assert_allclose(labels.sum(axis=1), 1, atol=1e-6)
    assert np.mean(labels.max(axis=1) < 1) == pytest.approx(0.6 * 2 / 3, abs=0.1)


def test_each_example_gets_either_cutmix_or_mixup():
    [(x, labels)] = read_batches(range(1), pasting=0.5, mixup=0.5)
    is_pasted, is_blended = np.ptp(x, axis=(1, 2, 3)) > 0, (x % 1 != 0).any(axis=(1, 2, 3))
    assert not (is_pasted & is_blended).any()
    assert [is_pasted.mean(), is_blended.mean()] == pytest.approx([0.5 * 2 / 3] * 2, abs=0.1)
    np.testing.assert_allclose(x.mean(axis=(1, 2, 3)), labels @ np.arange(3), atol=1e-6)


def test_mixing_ends_at_the_same_epoch_after_resuming_and_in_each_shard():
    settings = {"pasting": 0.5, "mixup": 0.5, "mixing_epoch_fraction": 0.75}
    batches = read_batches(range(8), **settings)
    assert [bool((labels % 1).any()) for _, labels in batches] == [True] * 6 + [False] * 2
    assert [bool((x % 1).any() or np.ptp(x, axis=(1, 2)).any()) for x, _ in batches] == [True] * 6 + [False] * 2
    for actual, expected in zip(read_batches(range(5, 8), shard=np.s_[1::2], **settings), batches[5:], strict=True):
        assert all(np.array_equal(shard, values[1::2]) for shard, values in zip(actual, expected, strict=True))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixup": 1.5}, "mixup"),
        ({"mixup": "high"}, "mixup"),
        ({"mixing_epoch_fraction": 20}, "mixing_epoch_fraction"),
        ({"pasting": 0.5, "mixup": 0.6}, "sum of at most 1"),
        ({"mixup": 0.5, "swaps": 0.2}, "mixup=0.5 .* swaps=0.2"),
        ({"mixup": 1, "mixing_epoch_fraction": 0.5}, "requires the number of epochs"),
    ],
)
def test_invalid_mixing_settings_raise(settings, message):
    with pytest.raises(kc.UserError, match=message):
        read_batches(None, **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, TWO_CLASS_DEFAULT),
        ({"head": "cnn"}, TWO_CLASS_DEFAULT),
        ({"class_count": 3}, MULTI_CLASS_DEFAULT),
        ({"epochs": 5}, NO_MIXING),
        ({"preset": "pose"}, NO_MIXING),
        ({"shape": (64, 1)}, NO_MIXING),
        ({"task": "regression"}, NO_MIXING),
        ({"augmentation": {"swaps": 0.2}}, NO_MIXING),
        ({"augmentation": {"pasting": 0}}, NO_MIXING),
        ({"augmentation": {"mixup": 0}, "class_count": 3}, NO_MIXING),
        ({"augmentation": {"pasting": 0.5}}, CUTMIX_ONLY),
        ({"augmentation": {"mixing_epoch_fraction": 0.5}}, (0, 1, 0.5)),
    ],
)
def test_default_mixing_depends_on_the_data_and_the_settings(settings, expected):
    recipe = create_recipe(**settings)
    assert get_mixing(recipe.resolve_defaults(recipe.load_data())) == expected


@pytest.mark.parametrize("settings", [{}, {"augmentation": {"pasting": 0.5}}])
def test_stored_cutmix_run_and_its_recipe_keep_their_augmentation(settings):
    stored = create_format_6_manifest(recipe := create_recipe(**settings))
    assert get_mixing(RunRequest(recipe).resolve_manifest(stored).recipe) == CUTMIX_ONLY
    assert (
        get_mixing(RunRequest(Recipe().merge_settings(stored["recipe"])).resolve_manifest(None).recipe) == CUTMIX_ONLY
    )


@pytest.mark.parametrize(("class_count", "pasting"), [(2, 0), (3, 0.5)])
def test_explicit_pasting_does_not_resume_a_run_with_default_mixup(class_count, pasting):
    stored = RunRequest(recipe := create_recipe(class_count)).resolve_manifest(None).as_dict()
    with pytest.raises(RunConflictError, match="mixup"):
        RunRequest(recipe.merge_settings({"augmentation": {"pasting": pasting}})).resolve_manifest(stored)


@pytest.mark.parametrize(
    ("name", "value", "expected"), [("zoom", 0.1, CUTMIX_ONLY), ("pasting", 0, NO_MIXING), ("swaps", 0.2, NO_MIXING)]
)
def test_stored_search_over_augmentation_does_not_adopt_mixup(name, value, expected):
    manifest = RunRequest(recipe := create_recipe()).resolve_manifest(create_format_6_manifest(recipe))
    before, after = (
        recipe.merge_settings({"augmentation": settings}).resolve_defaults(manifest.dataset)
        for settings in ({}, {name: value})
    )
    assert get_mixing(apply_candidate(manifest.recipe, before, after, {f"augmentation.{name}": value})) == expected


@pytest.mark.slow
def test_balanced_run_trains_with_default_mixing_and_records_it(run_cli):
    create_recipe(class_count=3)
    assert run_cli("train", "data.npz", "--epochs", 20, "--balanced", "--out", "run")[0] == 0
    assert get_mixing(Recipe.read("run/recipe.toml")) == MULTI_CLASS_DEFAULT
