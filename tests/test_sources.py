"""Loading arrays, tables and tensorflow-datasets."""

import gzip
import urllib.error
import urllib.request

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from synthetic_data import generate_glyphs, save_class_directories

import keras_capsnet as kc

X, Y = generate_glyphs(40, 4, (8, 8, 1))


def load_unsplit(source, **options):
    data = kc.data.load(source, validation_share=0, test_share=0, **options)
    examples = data.examples["train"]
    return examples.read(slice(None)), [data.class_names[label] for label in examples.labels]


def test_bundled_sample_is_balanced_and_reshuffled_each_epoch():
    data = kc.data.load()
    assert [set(np.bincount(data.examples[split].labels)) for split in ("train", "validation", "test")] == [
        {540},
        {60},
        {100},
    ]
    train = data.train
    first, second = (np.concatenate([y for _, y in train]) for _ in range(2))
    assert len(first) == 5400 and sorted(first) == sorted(second) and (first != second).any()


def test_splits_are_seeded_and_disjoint(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(200.0)[:, None] * np.ones(5), y=np.arange(200) < 20)

    def load_example_ids(seed):
        return [
            set(examples.inputs[:, 0]) for examples in kc.data.load(tmp_path / "a.npz", seed=seed).examples.values()
        ]

    assert load_example_ids(0) == load_example_ids(0) != load_example_ids(1)
    assert sum(map(len, load_example_ids(0))) == len(set.union(*load_example_ids(0))) == 200


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype("uint8").tobytes()


def test_idx_files_load_and_truncated_ones_are_rejected(tmp_path):
    images = tmp_path / "train-images-idx3-ubyte.gz"
    images.write_bytes(gzip.compress(encode_idx(X[..., 0])))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(encode_idx(Y))
    np.testing.assert_array_equal(load_unsplit(tmp_path)[0], X)
    for content in (images.read_bytes()[:-20], gzip.compress(encode_idx(X[..., 0])[:-5]), b""):
        images.write_bytes(content)
        with pytest.raises(ValueError, match=f"{images.name} is corrupt, truncated"):
            kc.data.load(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"X_train": X[..., 0], "Y_train": Y[:, None] + 1.0},
        {"images": X.reshape(40, 64), "labels": np.eye(4)[Y], "class_names": list("1234")},
        {"train_images": X.transpose(0, 3, 1, 2), "train_labels": (Y + 1).astype("S")},
    ],
)
def test_npz_layouts_load_identically(arrays, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    inputs, labels = load_unsplit(tmp_path / "a.npz")
    assert np.array_equal(inputs, X) and labels == list(map(str, Y + 1))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y.astype(object)}, "Python objects"),
        ({"x": X, "y": Y[1:]}, "one label for each input"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": X * np.nan, "y": Y}, "nan in its inputs"),
        ({"x": X, "y": Y * 0}, "only the class '0'"),
        ({"x": X, "y": Y / 3}, "not classes"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "no training examples of '4'"),
        ({"a": X, "b": Y}, "it holds a, b"),
    ],
)
def test_invalid_npz_is_rejected(arrays, message, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        kc.data.load(tmp_path / "a.npz")


CSV_VARIANTS = {
    "plain": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";").replace("0.", "0,"),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "upper case": lambda text: text.split("\n", 1)[0].upper() + "\n" + text.split("\n", 1)[1],
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n,,\n" if "," in text else "\n", 2),
    "title": lambda text: "My class, spring term\n\n" + text,
    "spaces": lambda text: text.replace(",", " , "),
    "last separator": lambda text: text.replace("\n", ",\n"),
}


@pytest.mark.parametrize("variant", [*CSV_VARIANTS, "excel"])
@pytest.mark.parametrize("input_type", ["files", "numbers"])
def test_csv_dialects_and_excel_load_identically(input_type, variant, tmp_path):
    names = np.array(["NA", "007", "cat", "été"])[Y]
    if input_type == "files":
        save_class_directories(tmp_path, X, Y * 0, ["pictures"])
        table, expected = pd.DataFrame({"file": [f"pictures/{row}.png" for row in range(40)]}), X
        table = table.set_axis(range(40))[lambda rows: ~rows["file"].str.contains("0.", regex=False)]
    else:
        expected = (X.reshape(40, 64, 1)[:, :12] // 16 / 16).astype("float32")
        table = pd.DataFrame(expected[..., 0]).add_prefix("t").assign(id=range(40))
    table = table.assign(label=names[table.index], split="train")
    if variant == "excel":
        table.to_excel(path := tmp_path / "table.XLSX", startrow=2, startcol=1, index=False, engine="openpyxl")
    else:
        (path := tmp_path / "table.csv").write_bytes(CSV_VARIANTS[variant](table.to_csv(index=False)).encode())
    inputs, labels = load_unsplit(path)
    np.testing.assert_allclose(inputs, expected[table.index], atol=1e-3)
    assert labels == list(names[table.index])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,t0,t1,t2\nx,1,2,3\ny,1,,3\n", "Line 3 .* 't1', is empty"),
        ("Title\nlabel,a,b\nx,1,2\n\ny,1,high\n", "Line 5 .* 'b', holds 'high'.*categorical_columns"),
        ('label,site,a\nx,n,1\ny,",2\nx,",3\ny,s,4\n', "Line 3 .* 'site': a quote opens"),
        ('label,a,site\nx,1,n\ny,2,"\nx,3,"\ny,4,s\n', "Line 3 .* 'site': a quote opens"),
        ('a,site,soil,label\n1,n,clay,x\n2,",",y\n', "Line 3 .* 'site': a quote opens"),
        ('label,site,a\nx,n,1\ny,",2\n', "ditto mark"),
        ('label,site\nx,n\ny,""""\nx,n\ny,n\n', "Line 3 .* holds only a quote"),
        ("label;a;b\n" + "x;950;0.5\ny;1.929;1.5\n" * 4, "Line 3 .* 1.929 could mark"),
        ("label,a\nx,950\ny,1.929\n", "Line 3 .* 1.929 could mark decimals or thousands"),
        ("label,a,b\nx,1,2\n,3,4\n", "Line 3 .* no label"),
        ("label,a,b\nx,1,2\ny,3,4,5\n", "Line 3 .* more cells"),
        ("label;a;b\nx;1,234;2\ny;5;4\n", "decimals or thousands"),
        ("label,a,b\ncat,1,2\nCat,3,4\n", "'Cat' and 'cat' could be one class or two"),
        ("label,a,b\nm,1,2\nM.,3,4\n", "'M.' and 'm' could be one class or two"),
        ("label,a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "Line 4 .* summary"),
        ("label,class,a\nx,1,2\n", "both 'label' and 'class'"),
        ("1,2,3\n4,5,6\n", "no header"),
        ("label,a\n", "no rows"),
        ("file,label\nmissing.png,x\n", "Line 2 .* 'missing.png' is not under"),
    ],
)
def test_invalid_or_ambiguous_table_is_reported(text, message, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        kc.data.load(tmp_path / "table.csv")


def test_header_is_detected_below_a_title_row(tmp_path):
    (tmp_path / "table.csv").write_text("Class,3B\n,a,b,label\n0,1,2,y\n1,3,4,n\n")
    assert load_unsplit(tmp_path / "table.csv")[1] == ["y", "n"]


def test_free_text_column_is_skipped_with_a_warning(tmp_path):
    (tmp_path / "table.csv").write_text("label,a,b,notes\nx,1,2,seen on day 3\ny,3,4,\n")
    with pytest.warns(UserWarning, match="columns notes"):
        assert load_unsplit(tmp_path / "table.csv")[0].tolist() == [[1, 2], [3, 4]]


def test_pixel_columns_partial_file_names_and_multi_label_cells_load(tmp_path):
    pd.DataFrame(X.reshape(40, 64)).add_prefix("pixel").assign(digit=Y).to_csv(tmp_path / "pixels.csv")
    np.testing.assert_array_equal(load_unsplit(tmp_path / "pixels.csv", label_column="Digit")[0], X)
    save_class_directories(tmp_path, X[:3], [0, 0, 0], ["deep/inside"], "PNG")
    (tmp_path / "tags.csv").write_text('id,labels\n0,"cat, dog"\n1.png,dog\n2,\n'.replace("1.png", "INSIDE\\1.png"))
    data = kc.data.load(tmp_path / "tags.csv", multi_label=True, validation_share=0, test_share=0)
    assert data.class_names == ("cat", "dog") and data.examples["train"].labels.tolist() == [[1, 1], [0, 1], [0, 0]]


def write_tfds_dataset(data_directory, name, version, x, y, num_classes, config=None, **text_features):
    features = {
        "image": tfds.features.Image(shape=x.shape[1:]),
        "label": tfds.features.ClassLabel(num_classes=num_classes),
    }
    examples = tf.data.Dataset.from_tensor_slices({"image": x, "label": y, **text_features})
    tfds.dataset_builders.store_as_tfds_dataset(
        name=name,
        config=config,
        version=version,
        features=tfds.features.FeaturesDict(features | dict.fromkeys(text_features, tfds.features.Text())),
        split_datasets={"train": examples, "test": examples},
        data_dir=data_directory,
        disable_shuffling=True,
    )


def test_tfds_dataset_loads_through_its_builder(tmp_path):
    assert tfds.core.utils.gcs_utils._is_gcs_disabled  # otherwise a builder blocks for minutes on GCS
    x, y = generate_glyphs(40, 10, (28, 28, 1))
    write_tfds_dataset(tmp_path, "mnist", "3.0.1", x, y, 10)
    data = kc.data.load("mnist:3.0.1", data_dir=tmp_path)
    assert (data.input_shape, data.num_classes, len(data.examples["validation"])) == ((28, 28, 1), 10, 10)
    inputs, labels = next(data.examples["test"].to_dataset(40).as_numpy_iterator())
    assert np.array_equal(inputs, x) and np.array_equal(labels, y)


def test_emnist_letters_are_transposed_and_named(tmp_path):
    x, y = generate_glyphs(52, 26, (28, 28, 1))
    write_tfds_dataset(tmp_path, "emnist", "3.1.0", x.swapaxes(1, 2), y + 1, 37, "letters")
    data = kc.data.load("emnist/letters", data_dir=tmp_path)
    assert data.class_names[::25] == ("A", "Z") and np.array_equal(data.examples["test"].labels, y)
    assert np.array_equal(data.examples["test"].inputs, x)


def test_tfds_handles_three_supervised_keys_hyphenated_config_and_missing_dependency(tmp_path, monkeypatch):
    write_tfds_dataset(tmp_path, "places", "1.0.0", X, Y, 4, "in-doors", filename=["a.png"] * 40)
    monkeypatch.setattr(tfds.core.DatasetInfo, "supervised_keys", ("image", "label", "filename"))
    assert kc.data.load("places/in-doors", data_dir=tmp_path).num_classes == 4
    monkeypatch.setattr(tfds, "builder", lambda *_, **__: __import__("not_installed"))
    with pytest.raises(ValueError, match="needs the package not_installed"):
        kc.data.load("places", data_dir=tmp_path)


def test_tfds_reports_network_failure_and_unknown_name(tmp_path, monkeypatch):
    def raise_url_error(*_, **__):
        raise urllib.error.URLError("Name or service not known")

    monkeypatch.setattr(urllib.request, "urlopen", raise_url_error)
    with pytest.raises(ValueError, match="no network"):
        kc.data.load("cifar10", data_dir=tmp_path)
    with pytest.raises(ValueError, match="'cifar11' is not a file, a directory or a tensorflow-datasets name"):
        kc.data.load("cifar11", data_dir=tmp_path)
