"""Schema inference for tables and arrays. Ambiguous content raises a descriptive error."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_data import RNG, X, Y, create_table, load_as_csv

import keras_capsnet as kc
from keras_capsnet.data.inference import shapes

pytestmark = pytest.mark.usefixtures("empty_working_directory")


@pytest.mark.parametrize(
    ("name", "values", "is_input"),
    [
        ("row_number", range(100, 140), False),
        ("Unnamed: 0", np.arange(40) % 20, False),
        ("#", range(40), False),
        ("CaseNumber", np.random.default_rng(0).permutation(9999)[:40], False),
        ("store_id", np.arange(40) % 3, False),
        ("day", pd.date_range("2020-01-01", periods=40), False),
        ("group", np.arange(40) % 3, True),
        ("price", np.random.default_rng(0).permutation(9999)[:40], True),
        ("NO", np.random.default_rng(0).integers(9, size=40), True),
        ("y", np.random.default_rng(0).integers(9, size=40), True),
        ("refractive index", np.random.default_rng(0).random(40), True),
    ],
)
def test_identifier_and_date_columns_are_excluded_from_inputs(name, values, is_input):
    data = load_as_csv(create_table(**{name: values}))
    assert data.reads.columns == ("size", "mass", *[name] * is_input) and (name in data.summary)
    if name != "day":
        assert kc.data.load("table.csv", columns=["size", name]).reads.columns == ("size", name)


@pytest.mark.parametrize("values", [range(100, 140), np.arange(40) % 20, np.arange(40) ** 2, -(np.arange(40) ** 2)])
def test_counter_without_an_index_name_needs_an_option(values):
    with pytest.raises(
        ValueError, match=r"'dose' could number the rows.*ignore_columns=\['dose'\].*ignore_columns=\[\]"
    ):
        load_as_csv(create_table(dose=values))
    assert kc.data.load("table.csv", ignore_columns=["dose"]).reads.columns == ("size", "mass")
    for keep_all in ([], [""]):
        assert kc.data.load("table.csv", ignore_columns=keep_all).reads.columns == ("size", "mass", "dose")


def test_measurement_that_is_named_like_an_index_or_has_a_unit_is_not_dropped():
    with pytest.raises(ValueError, match="'atomic_number' could number the rows"):
        load_as_csv(create_table(atomic_number=RNG.permutation(99)[:40]))
    with pytest.raises(ValueError, match=r"'load', holds '0\.5 kg'"):
        load_as_csv(create_table(load=[f"{row}.5 kg" for row in range(40)]))


RANDOM_WALKS, NOISE = RNG.normal(size=(40, 60)).cumsum(axis=1), RNG.normal(size=(40, 60))


@pytest.mark.parametrize(
    ("values", "prefix", "shape"),
    [
        (NOISE, "sensor_", (60,)),
        (RANDOM_WALKS, "feature_", (60,)),
        (RANDOM_WALKS[:, :20], "V", (20,)),
        (NOISE, "t", (60, 1)),
        (X.reshape(40, 64), "pixel", (8, 8, 1)),
    ],
)
def test_numbered_columns_are_inferred_as_table_signal_or_image(values, prefix, shape):
    table = pd.DataFrame(values).add_prefix(prefix).assign(label=Y)
    data = load_as_csv(table)
    assert data.input_shape == shape
    if len(shape) > 1:
        np.testing.assert_array_equal(
            load_as_csv(table[table.columns[::-1]]).examples["test"].inputs, data.examples["test"].inputs
        )
    assert load_as_csv(table, kind="table").input_shape == (values.shape[1],)


@pytest.mark.parametrize("values", [NOISE, RANDOM_WALKS])
@pytest.mark.parametrize("prefix", ["", "V", "amplitude_"])
def test_anonymous_numbered_columns_need_kind_whatever_their_values(values, prefix):
    with pytest.raises(ValueError, match=r'kind="table".*kind="signal"'):
        load_as_csv(pd.DataFrame(values).add_prefix(prefix).assign(label=Y))
    assert kc.data.load("table.csv", kind="signal").input_shape == (60, 1)


def test_time_steps_beside_a_measurement_need_an_option():
    with pytest.raises(ValueError, match=r"""kind="table".*kind="signal" and ignore_columns=\['rpm'\]"""):
        load_as_csv(pd.DataFrame(NOISE).add_prefix("t").assign(rpm=RNG.random(40), label=Y))
    assert kc.data.load("table.csv", kind="signal", ignore_columns=["rpm"]).input_shape == (60, 1)


@pytest.mark.parametrize(
    ("stored_shape", "dtype", "expected"),
    [
        ((20,), "float32", (20,)),
        ((784,), "float32", (28, 28, 1)),
        ((150, 1), "float32", (150, 1)),
        ((3, 20), "float32", (20, 3)),
        ((128, 9), "float32", (128, 9)),
        ((128, 3, 1), "float32", (128, 3)),
        ((28, 28), "float32", (28, 28, 1)),
        ((20, 30), "float32", (20, 30, 1)),
        ((16, 48), "uint8", (16, 48, 1)),
        ((3, 16, 24), "float32", (16, 24, 3)),
        ((16, 16, 13), "uint16", (16, 16, 13)),
        ((9, 9, 9), "uint8", (9, 9, 9, 1)),
        ((1, 6, 9, 9), "float32", (6, 9, 9, 1)),
        ((60,), "float32", {"table": (60,), "signal": (60, 1)}),
        ((1024,), "uint8", {"table": (1024,), "signal": (1024, 1), "image": (32, 32, 1)}),
        ((22, 96, 1), "float32", {"signal": (96, 22), "image": (22, 96, 1)}),
        ((1, 22, 96), "float32", {"signal": (96, 22), "image": (22, 96, 1)}),
        ((24, 7, 7), "float32", {"image": (7, 7, 24), "volume": (24, 7, 7, 1)}),
        ((3, 3, 200), "float32", {"image": (3, 3, 200), "volume": (3, 3, 200, 1)}),
    ],
)
def test_array_shape_has_one_reading_or_lists_each(stored_shape, dtype, expected):
    np.savez("set.npz", x=(x := RNG.uniform(0, 255, (40, *stored_shape)).astype(dtype)), y=Y)
    if isinstance(expected, dict):
        with pytest.raises(ValueError, match=".*".join(f'kind="{kind}"' for kind in expected)):
            kc.data.load("set.npz")
    for kind, shape in expected.items() if isinstance(expected, dict) else [(None, expected)]:
        inputs = kc.data.load("set.npz", kind=kind, validation_share=0, test_share=0).examples["train"].inputs
        moved = np.moveaxis(x.squeeze(), 1, -1)
        is_moved = moved.shape[1:] == shape != x.squeeze().shape[1:]
        np.testing.assert_array_equal(inputs, moved if is_moved else x.reshape(40, *shape), strict=True)


@given(shape=st.lists(st.sampled_from([1, 2, 3, 7, 9, 22, 40]), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_inferred_shape_does_not_depend_on_the_order_of_the_values(shape, seed):
    def infer_or_describe(x):
        try:
            return shapes.infer_shape(x, None, None, "x")
        except ValueError as error:
            return str(error)

    noise = np.random.default_rng(seed).random((8, *shape))
    assert infer_or_describe(noise) == infer_or_describe(np.sort(noise, axis=None).reshape(noise.shape))


def test_array_name_selects_among_plausible_readings():
    for name, shape in {"features": (60,), "signals": (60, 1)}.items():
        np.savez("set.npz", **{name: NOISE, "labels": Y})
        assert kc.data.load("set.npz").input_shape == shape


def test_codes_of_a_digit_width_are_no_image():
    np.savez("set.npz", x=RNG.integers(0, 3, (40, 64), "uint8"), y=Y)
    with pytest.raises(ValueError, match="several readings"):
        kc.data.load("set.npz")


def test_splits_are_inferred_from_a_column_or_file_names():
    table = create_table().sample(frac=1, random_state=0)
    sizes = {"train": 24, "validation": 6, "test": 10}
    assert (
        load_as_csv(table.assign(fold=np.repeat(["Training", "PublicTest", "PrivateTest"], [24, 6, 10]))).sizes == sizes
    )
    assert load_as_csv(table.assign(is_valid=np.arange(40) < 7)).sizes["validation"] == 7
    Path("set").mkdir()
    table[:30].to_csv("set/Pets_TRAIN.csv")
    table[30:][table.columns[::-1]].to_csv("set/Pets_TEST.csv")
    test = kc.data.load("set").examples["test"]
    np.testing.assert_allclose(test.inputs, table[30:][["size", "mass"]], rtol=1e-6)
    table[30:].drop(columns="label").to_csv("set/Pets_TEST.csv")
    assert sum(kc.data.load("set").sizes.values()) == 30


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        (["a b", "a", "b c", "a c"], {"multi_label": True}, ("a", "b", "c")),
        (["pug", "golden retriever"], {"multi_label": True}, ("golden retriever", "pug")),
        (["a", "b", "a;b", "b"], {}, "'a;b' could be several labels or one class"),
        (["a", "b", "a;b", "b"], {"literal_labels": True}, ("a", "a;b", "b")),
        (list(range(100, 180, 2)), {}, "40 different values in 40 examples"),
        ([index / 7 for index in range(20)], {}, "looks like a measurement"),
    ],
)
def test_label_column_is_parsed_or_rejected(labels, options, expected):
    table = create_table().assign(label=np.resize(labels, 40))
    if isinstance(expected, tuple):
        assert load_as_csv(table, **options).class_names == expected
    else:
        with pytest.raises(ValueError, match=expected):
            load_as_csv(table, **options)


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_tables_without_a_header_load(separator):
    np.savetxt("signals.txt", np.c_[Y + 1, RANDOM_WALKS], delimiter=separator)
    create_table().to_csv("iris.data", sep=separator, header=False, index=False)
    signals, table = kc.data.load("signals.txt", kind="signal"), kc.data.load("iris.data")
    assert (signals.input_shape, table.input_shape, table.class_names) == ((60, 1), (2,), ("cat", "dog"))
    assert sum(signals.sizes.values()) == sum(table.sizes.values()) == 40 and signals.class_names == ("1", "2")


def test_missing_label_column_error_lists_candidates():
    with pytest.raises(ValueError, match=r"could be in 'kind'.*label_column"):
        load_as_csv(create_table().rename(columns={"label": "kind"}))


def test_excel_ignores_blank_cells_and_rejects_uncached_formulas():
    create_table().rename(columns={"size": "size\n(cm)"}).to_excel("table.xlsx", index=False)
    workbook = openpyxl.load_workbook("table.xlsx")
    workbook.active["XFD1048576"] = " "
    workbook.save("stray.xlsx")
    assert kc.data.load("stray.xlsx").reads.columns == ("size (cm)", "mass")
    create_table(area=[f"=A{row}*2" for row in range(2, 42)]).to_excel("table.xlsx", index=False)
    with pytest.raises(ValueError, match="formulas from cell C2 down have no stored values"):
        kc.data.load("table.xlsx")
