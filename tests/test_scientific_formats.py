"""MATLAB, HDF5, WAV, NIfTI and Parquet files, and images of any bands and depth, are read without loss."""

import io
from pathlib import Path

import h5py
import imagecodecs
import nibabel
import numpy as np
import pandas as pd
import pytest
import scipy.io
import tifffile
from PIL import Image
from sample_data import PET_NAMES, RNG, X, Y, assert_contains_glyphs, create_table
from scipy.io import wavfile

import keras_capsnet as kc

pytestmark = pytest.mark.usefixtures("empty_working_directory")


def save_examples(examples, suffix, save):
    """Save the first half of `examples` as one class and the rest as another, so that they load in order."""
    for index, example in enumerate(examples):
        (directory := Path("set", PET_NAMES[2 * index // len(examples)])).mkdir(parents=True, exist_ok=True)
        save(directory / f"{index:02}{suffix}", example)


def load_inputs(source="set", **options):
    return kc.data.load(source, validation_share=0, test_share=0, **options).examples["train"].read(slice(None))


def save_hdf5(path, arrays, **attributes):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values).attrs.update(attributes)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("set.mat", lambda path: scipy.io.savemat(path, {"X": X, "y": Y})),
        (
            "set.MAT",
            lambda path: scipy.io.savemat(path, {"X": np.moveaxis(X, 0, -1), "y": Y[:, None]}, appendmat=False),
        ),
        ("set.mat", lambda path: scipy.io.savemat(path, {"study": {"data": X, "labels": PET_NAMES[Y].astype(object)}})),
        ("set.mat", lambda path: save_hdf5(path, {"X": X.T, "y": Y[None]}, MATLAB_class="uint8")),
        ("set.h5", lambda path: save_hdf5(path, {"images": X.astype(">u2"), "labels": PET_NAMES[Y].astype(object)})),
        (
            "set.hdf5",
            lambda path: save_hdf5(path, {"train/x": X[:30], "train/y": Y[:30], "test/x": X[30:], "test/y": Y[30:]}),
        ),
    ],
    ids=["mat", "examples last", "struct", "mat 7.3", "string labels", "groups"],
)
def test_array_file_loads_and_a_truncated_one_is_named(name, save):
    save(name)
    assert_contains_glyphs(kc.data.load(name))
    Path(name).write_bytes(Path(name).read_bytes()[:300])
    with pytest.raises(kc.UserError, match=f"{name} is corrupt, truncated"):
        kc.data.load(name)


def test_arrays_in_several_files_and_under_other_names_load():
    Path("set").mkdir()
    for split, rows in {"train": slice(30), "test": slice(30, 40)}.items():
        scipy.io.savemat(f"set/{split}_8x8.mat", {"X": X[rows], "y": Y[rows]})
    assert_contains_glyphs(data := kc.data.load("set"))
    assert data.sizes["test"] == 10
    save_hdf5("other.h5", {"trials": X, "valence": Y, "arousal": 1 - Y})
    with pytest.raises(kc.UserError, match=r"it holds .*valence.*columns and label_column"):
        kc.data.load("other.h5")
    assert_contains_glyphs(kc.data.load("other.h5", columns=["trials"], label_column="valence"))


def test_variables_of_an_example_file_are_selected_by_words_of_their_names():
    signals = RNG.normal(size=(6, 50, 2)).astype("float32")

    def save_variables(path, signal):
        scipy.io.savemat(
            path, {f"X{path.stem}_DE_time": signal[:, :1], f"X{path.stem}_FE_time": signal[:, 1:], "rpm": 1797}
        )

    save_examples(signals, ".mat", save_variables)
    with pytest.raises(kc.UserError, match=r"X00_DE_time, X00_FE_time.*columns"):
        load_inputs()
    np.testing.assert_array_equal(load_inputs(columns=["DE_time"]), signals[..., :1])
    np.testing.assert_array_equal(load_inputs(columns=["DE", "FE"]), signals)


def test_wav_files_of_any_depth_agree_and_other_sample_rates_are_rejected():
    signals = RNG.integers(-128, 128, (4, 40, 2)) / 128
    encodings = [
        (signals[0] * 128 + 128).astype("uint8"),
        (signals[1] * 2**15).astype("int16"),
        (signals[2] * 2**31).astype("int32"),
        signals[3].astype("float32"),
    ]
    save_examples(encodings, ".wav", lambda path, samples: wavfile.write(path, 8000, samples))
    np.testing.assert_array_equal(load_inputs(), signals)
    assert kc.data.load("set").reads.sample_rate == 8000
    wavfile.write("set/dog/03.wav", 16000, encodings[3])
    with pytest.raises(kc.UserError, match=r"03\.wav has a sample rate of 16000 Hz"):
        load_inputs()
    Path("set/dog/03.wav").write_bytes(Path("set/dog/02.wav").read_bytes()[:-16])
    with pytest.raises(kc.UserError, match=r"03\.wav is corrupt, truncated"):
        load_inputs()


def test_nifti_volumes_are_oriented_and_unequal_ones_are_resized():
    volumes = RNG.normal(size=(4, 6, 8, 10)).astype("float32")
    save_examples(volumes, ".nii.gz", lambda path, volume: nibabel.Nifti1Image(volume, np.eye(4)).to_filename(path))
    nibabel.Nifti1Image(volumes[0, ::-1], np.diag([-1, 1, 1, 1])).to_filename("set/cat/00.nii.gz")
    np.testing.assert_array_equal(load_inputs(), volumes[..., None])
    nibabel.Nifti1Image(np.full((12, 9, 7), 5, "int16"), np.eye(4)).to_filename("set/dog/04.nii")
    np.testing.assert_allclose(load_inputs()[-1], np.full((6, 8, 10, 1), 5), rtol=1e-5)
    assert load_inputs(input_shape=[3, 4, 5, 1]).shape == (5, 3, 4, 5, 1)


@pytest.mark.parametrize(
    ("band_count", "dtype", "options"),
    [
        (4, "uint8", {"photometric": "rgb", "extrasamples": ["unassalpha"]}),
        (4, "uint8", {"photometric": "rgb", "extrasamples": ["unspecified"], "compression": "lzw"}),
        (2, "uint8", {"photometric": "minisblack", "planarconfig": "contig"}),
        (3, "uint16", {"photometric": "rgb"}),
        (13, "uint16", {"photometric": "minisblack", "planarconfig": "separate"}),
        (5, "float32", {"photometric": "minisblack", "planarconfig": "contig"}),
        (6, "int16", {"photometric": "minisblack", "planarconfig": "separate"}),
    ],
)
def test_tiff_keeps_every_band_and_bit(band_count, dtype, options):
    tiles = RNG.uniform(0, 255 if dtype == "uint8" else 30000, (4, 8, 20, band_count)).astype(dtype)
    is_planar = options.get("planarconfig") == "separate"
    save_examples(
        tiles,
        ".tif",
        lambda path, tile: tifffile.imwrite(path, np.moveaxis(tile, -1, 0) if is_planar else tile, **options),
    )
    np.testing.assert_allclose(load_inputs() * (257 if dtype == "uint16" else 1), tiles, rtol=1e-6)


def test_tiff_stack_is_a_volume():
    stacks = RNG.integers(0, 4096, (4, 5, 8, 9), "uint16")
    save_examples(
        stacks, ".tif", lambda path, stack: tifffile.imwrite(path, stack, imagej=True, metadata={"axes": "ZYX"})
    )
    np.testing.assert_array_equal(load_inputs(), stacks[..., None])


def test_alpha_band_of_a_tiff_is_opacity_if_other_files_lack_it_or_input_shape_says_so():
    tiles = np.full((4, 8, 8, 4), (10, 20, 30, 51), "uint8") + np.arange(4, dtype="uint8")[
        :, None, None, None
    ] * np.uint8([1, 0, 0, 0])
    save_examples(tiles, ".tif", lambda path, tile: Image.fromarray(tile).save(path))
    np.testing.assert_allclose(load_inputs(input_shape=[8, 8, 3])[0, 0, 0], (206, 208, 210), atol=0.2)
    Image.fromarray(tiles[0, ..., :3]).save("set/dog/opaque.png")
    assert load_inputs().shape == (5, 8, 8, 3)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_png_keeps_every_bit(channel_count):
    images = RNG.integers(0, 65536, (4, 8, 9, channel_count), "uint16")
    save_examples(images, ".png", lambda path, image: path.write_bytes(imagecodecs.png_encode(image)))
    np.testing.assert_array_equal((load_inputs() * 257).round(), images)


def test_measurement_in_the_alpha_band_of_a_png_needs_input_shape():
    tiles = RNG.integers(40, 160, (4, 8, 8, 4), "uint8")
    save_examples(tiles, ".png", lambda path, tile: Image.fromarray(tile).save(path))
    with pytest.raises(kc.UserError, match=r"measurement.*8x8x4.*8x8x3"):
        load_inputs()
    np.testing.assert_array_equal(load_inputs(input_shape=[8, 8, 4]), tiles)


def test_parquet_table_equals_its_csv():
    table = create_table(
        site=pd.Categorical(["n", "s", None, "n"] * 10), smoker=RNG.random(40) < 0.5, day=pd.Timestamp("2020-01-01")
    )
    table.to_csv("table.csv", index=False)
    table.set_axis(RNG.permutation(40)).to_parquet("table.parquet")
    assert kc.data.load("table.parquet").fingerprint == kc.data.load("table.csv").fingerprint
    assert kc.data.load("table.parquet").reads.columns == ("size", "mass", "site", "smoker")


def test_parquet_columns_of_lists_and_of_encoded_images_load():
    def encode_png(image):
        Image.fromarray(image[..., 0]).save(buffer := io.BytesIO(), "PNG")
        return {"bytes": buffer.getvalue(), "path": None}

    pd.DataFrame({"pixels": list(X.reshape(40, 64)), "label": Y}).to_parquet("lists.parquet")
    pd.DataFrame({"image": list(map(encode_png, X)), "label": Y}).to_parquet("images.parquet")
    assert_contains_glyphs(kc.data.load("lists.parquet"))
    assert_contains_glyphs(kc.data.load("images.parquet"))


def test_unsupported_format_is_named():
    save_examples(range(4), ".flac", lambda path, _: path.write_bytes(b"fLaC"))
    Image.new("L", (8, 8)).save("set/cat/cover.png")
    with pytest.raises(kc.UserError, match=r"holds \.flac files.*not supported.*WAV"):
        kc.data.load("set")
    with pytest.raises(kc.UserError, match=r"has the format \.flac, which is not supported"):
        kc.data.load("set/cat/00.flac")


@pytest.mark.parametrize("source", ["set", "set/labels.csv"])
def test_roboflow_versions_of_a_photo_share_a_split(source):
    paths = [Path(f"set/{PET_NAMES[index % 2]}/{index // 6}_jpg.rf.{index:032x}.png") for index in range(72)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8([[index // 6 * 2 + index % 2, index]])).save(path)
    pd.DataFrame({"file": [path.name for path in paths], "label": [path.parent.name for path in paths]}).to_csv(
        "set/labels.csv", index=False
    )
    photos_by_split = [set(examples.inputs[:, 0, 0, 0]) for examples in kc.data.load(source).examples.values()]
    assert len(photos_by_split) == 3 and sum(map(len, photos_by_split)) == 24


def test_deep_color_netpbm_is_rejected_instead_of_reduced():
    save_examples(
        RNG.integers(4096, size=(4, 48)),
        ".ppm",
        lambda path, values: path.write_bytes(b"P6 4 4 4095 " + values.astype(">u2").tobytes()),
    )
    with pytest.raises(kc.UserError, match="more than 8 bits"):
        load_inputs()
    assert load_inputs(full_depth=False).shape == (4, 4, 4, 3)
