"""Groups and duplicate examples never span two splits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_data import PET_NAMES, X, Y, create_table, load_as_csv
from synthetic_data import save_class_directories

import keras_capsnet as kc
from keras_capsnet.data import splits
from keras_capsnet.tasks.classification.target import create_target

pytestmark = pytest.mark.usefixtures("empty_working_directory")


@given(seed=st.integers(0, 999), max_group_size=st.integers(1, 8), has_mixed_labels=st.booleans())
def test_split_keeps_groups_intact_and_every_class_in_training(seed, max_group_size, has_mixed_labels):
    rng = np.random.default_rng(seed)
    group_ids = np.repeat(np.arange(120), rng.integers(1, max_group_size + 1, 120))
    labels = rng.integers(4, size=len(group_ids)) if has_mixed_labels else group_ids % 4
    held_out = splits.sample_holdout(labels, create_target(4), group_ids, {"test": 0.2, "validation": 0.1}, seed)
    split_masks = [splits.get_train_mask(held_out, len(group_ids)), *held_out.values()]
    assert sum(len(set(group_ids[mask])) for mask in split_masks) == 120 and set(labels[split_masks[0]]) == {0, 1, 2, 3}
    assert held_out["test"].mean() == pytest.approx(0.2, abs=0.05)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ({"Subject": np.arange(80) // 4}, {}),
        ({"owner": np.arange(80) // 4}, {"group": "owner"}),
        ({"name": [f"S{row // 4}_{row % 4}" for row in range(80)]}, {"group": r"S\d+"}),
    ],
)
def test_group_column_keeps_each_group_in_one_split(column, options):
    data = load_as_csv(create_table(80, **column).assign(mass=np.arange(80) // 4 + 0.5), **options)
    groups_by_split = [set(subset.inputs[:, 1]) for subset in data.examples.values()]
    assert data.input_shape == (2,)
    assert len(groups_by_split) == 3
    assert sum(map(len, groups_by_split)) == 20
    assert "Groups:     20," in data.summary


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("name", "different for every"),
        ("S", "the same for all"),
        ("S1_", "does not match 'S0_0'"),
        ("[", "nor a valid regular"),
    ],
)
def test_invalid_group_pattern_is_rejected(group, message):
    with pytest.raises(ValueError, match=message):
        load_as_csv(create_table(name=[f"S{row // 4}_{row % 4}" for row in range(40)]), group=group)


def test_path_groups_and_duplicates_stay_in_one_split(tmp_path):
    save_class_directories(
        tmp_path / "p9",
        X,
        Y + 2 * (np.arange(40) // 8),
        [f"{pet}/p{patient}" for patient in range(5) for pet in PET_NAMES],
    )
    assert kc.data.load(tmp_path / "p9", group=r"p\d").sizes == {"train": 24, "validation": 8, "test": 8}
    np.savez("set.npz", x_train=np.concatenate([X, X]), y_train=np.tile(Y, 2), x_test=X[:5], y_test=Y[:5])
    data = kc.data.load("set.npz")
    train_images, validation_images = (
        {image.tobytes() for image in data.examples[split].inputs} for split in ("train", "validation")
    )
    assert validation_images
    assert not train_images & validation_images
    assert "5 in the source's own test split that its train split has" in data.summary


def test_equal_rows_of_a_table_with_few_possible_rows_are_no_duplicates():
    data = load_as_csv(create_table(120, site=["a", "b", "c", "d"] * 30)[["site", "label"]])
    assert data.sizes["test"] == 18 and not data.seen_examples.find(data.examples["test"].identities).any()
    assert set(data.examples["train"].inputs[:, 0]) == {0, 1, 2, 3}
