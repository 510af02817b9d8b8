"""Image decoding, image directories and augmentation."""

import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from synthetic_data import generate_glyphs, save_class_directories

import keras_capsnet as kc
from keras_capsnet.data import loading
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.export import image_decoding
from keras_capsnet.preprocessing import augmentation
from keras_capsnet.schema import InputSchema

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), "uint8")


def create_encoded_images(path):
    return EncodedImages(np.array([str(path)], object))


def decode_in_graph(content, shape):
    encoded, input_schema = tf.constant([content]), InputSchema.from_shape(shape)
    return image_decoding._decode_file(
        input_schema, encoded[0], image_decoding._read_orientations(encoded)[0], tf.constant(0)
    ).pixels[0]


def decode_and_check_serving(path, shape=(6, 10, 3)):
    """Decode `path` as training does, and assert that the serving graph agrees within two gray levels."""
    pixels = np.concatenate(list(create_encoded_images(path).decode_chunks(shape)))[0].astype("float32")
    if path.suffix not in (".tif", ".pgm", ".ppm"):
        np.testing.assert_allclose(decode_in_graph(path.read_bytes(), shape), pixels, atol=2)
    return pixels


@pytest.mark.parametrize(
    ("mode", "extension"),
    [
        ("RGB", "PNG"),
        ("L", "png"),
        ("P", "png"),
        ("1", "png"),
        ("RGB", "bmp"),
        ("P", "gif"),
        ("RGB", "webp"),
        ("CMYK", "JPG"),
        ("P", "bmp"),
        ("L", "bmp"),
        ("RGBA", "bmp"),
        ("RGB", "tif"),
        ("L", "pgm"),
        ("RGB", "ppm"),
    ],
)
def test_color_modes_decode_like_pillow(mode, extension, tmp_path):
    Image.fromarray(PIXELS).convert(mode).save(path := tmp_path / f"image.{extension}", lossless=True, quality=100)
    np.testing.assert_allclose(
        decode_and_check_serving(path), Image.open(path).convert("RGB"), atol=3 if mode == "CMYK" else 0.01
    )
    np.testing.assert_allclose(
        decode_and_check_serving(path, (6, 10, 1))[..., 0], Image.open(path).convert("L"), atol=3
    )


def test_16_bit_precision_is_preserved_and_transparency_becomes_white(tmp_path):
    values = np.arange(60, dtype="uint16").reshape(6, 10) * 10
    Image.fromarray(values).save(tmp_path / "deep.png")
    np.testing.assert_allclose(
        decode_and_check_serving(tmp_path / "deep.png", (6, 10, 1))[..., 0], values / 257, atol=0.002
    )
    Image.new("RGBA", (10, 6), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (decode_and_check_serving(tmp_path / "clear.png") == 255).all()


@given(
    size=st.tuples(*[st.integers(1, 90)] * 4),
    mode=st.sampled_from(["L", "RGB", "RGBA", "LA"]),
    is_grayscale=st.booleans(),
)
def test_training_and_serving_resize_identically(size, mode, is_grayscale, tmp_path_factory):
    values = np.random.default_rng(size).integers(0, 256, (*size[:2], 4), "uint8")
    Image.fromarray(values).convert(mode).save(path := tmp_path_factory.mktemp("images") / "image.png")
    assert decode_and_check_serving(path, (*size[2:], 1 if is_grayscale else 3)).shape[:2] == size[2:]


FOREGROUND_MASK = np.arange(60).reshape(6, 10) % 7 < 3


@pytest.mark.parametrize(
    ("extension", "mode", "color_key"), [("gif", "P", 1), ("png", "P", 1), ("png", "RGB", (9, 9, 9)), ("png", "L", 9)]
)
@pytest.mark.parametrize(("foreground", "background"), [(0, 255), (80, 255), (255, 0)])
def test_transparent_color_becomes_a_contrasting_background(
    extension, mode, color_key, foreground, background, tmp_path
):
    image = Image.fromarray((~FOREGROUND_MASK).astype("uint8"))
    image.putpalette([foreground] * 3 + [9] * 3)
    image.convert(mode).save(path := tmp_path / f"image.{extension}", transparency=color_key)
    np.testing.assert_array_equal(
        decode_and_check_serving(path)[..., 0], np.where(FOREGROUND_MASK, foreground, background)
    )


def test_fourth_byte_of_uncompressed_bmp_is_not_alpha(tmp_path):
    rows = np.dstack([PIXELS[::-1, :, ::-1], np.zeros((6, 10), "uint8")]).tobytes()
    header = struct.pack("<2sI4xIIiiHHII16x", b"BM", 54 + len(rows), 54, 40, 10, 6, 1, 32, 0, len(rows))
    (path := tmp_path / "image.bmp").write_bytes(header + rows)
    np.testing.assert_array_equal(decode_and_check_serving(path), PIXELS)


def test_only_the_first_exif_directory_sets_the_orientation(tmp_path):
    directories = struct.pack("<HHHIIIHHHIII", 1, 0x128, 3, 1, 2, 26, 1, 0x112, 3, 1, 3, 0)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + directories
    Image.fromarray(PIXELS).save(path := tmp_path / "photo.jpg", exif=exif, quality=100, subsampling=0)
    np.testing.assert_allclose(decode_and_check_serving(path), PIXELS, atol=4)


@pytest.mark.parametrize(
    ("byte_order", "extension"), [("<", "jpg"), (">", "jpg"), (">", "png"), ("<", "webp"), ("<", "tif")]
)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(orientation, byte_order, extension, tmp_path):
    exif = Image.Exif()
    exif.endian, exif[274] = byte_order, orientation
    save_options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(extension, {})
    Image.fromarray(PIXELS).save(path := tmp_path / f"photo.{extension}", exif=exif, **save_options)
    upright = np.array(ImageOps.exif_transpose(Image.open(path)))
    assert create_encoded_images(path).infer_input_shape() == upright.shape
    np.testing.assert_allclose(decode_and_check_serving(path, upright.shape), upright, atol=4)


def create_oversized_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def test_oversized_images_are_rejected_from_their_headers(tmp_path):
    (tmp_path / "huge.png").write_bytes(create_oversized_png())
    with pytest.raises(ValueError, match=r"huge.png \(9000×9000, more than"):
        decode_and_check_serving(tmp_path / "huge.png")
    with pytest.raises(tf.errors.InvalidArgumentError, match="more than 80,000,000 pixels"):
        decode_in_graph(create_oversized_png(), (6, 10, 3))


@pytest.fixture
def image_directory(tmp_path):
    return save_class_directories(tmp_path / "data", *generate_glyphs(30, 3, (12, 8, 3)), ["b", "ねこ", "a a"], "JPG")


def test_hidden_and_non_image_files_are_skipped(image_directory):
    for ignored_path in (
        ".DS_Store",
        "b/Thumbs.db",
        "b/._0.JPG",
        "__MACOSX/b/x.jpg",
        ".ipynb_checkpoints/x.png",
        "b/notes.txt",
    ):
        (image_directory / ignored_path).parent.mkdir(parents=True, exist_ok=True)
        (image_directory / ignored_path).write_text("junk")
    Image.new("L", (300, 200)).save(image_directory / "b" / "large.png")
    with pytest.warns(UserWarning, match="notes.txt"):
        data = kc.data.load(image_directory)
    assert (data.class_names, data.input_shape, data.value_range) == (("a a", "b", "ねこ"), (12, 8, 3), (0, 255))
    assert sum(map(len, data.examples.values())) == 31
    assert all(set(examples.labels) == {0, 1, 2} for examples in data.examples.values())


@pytest.mark.parametrize("defect", ["empty", "text", "truncated", "pages"])
def test_unreadable_file_is_named_in_the_error(image_directory, defect):
    invalid_path = image_directory / "b" / ("bad.tif" if defect == "pages" else "bad.jpg")
    image = Image.fromarray(PIXELS).resize((100, 100))
    image.save(invalid_path, **({"save_all": True, "append_images": [image]} if defect == "pages" else {}))
    if defect != "pages":
        invalid_path.write_bytes(
            {"empty": b"", "text": b"<html>", "truncated": invalid_path.read_bytes()[:-1200]}[defect]
        )
    with pytest.raises(ValueError, match=f"Cannot read .*{invalid_path.name}"):
        kc.data.load(image_directory)


def test_split_directories_are_preserved_and_train_is_a_valid_class_name(tmp_path):
    for split, count in (("Train", 20), ("val", 4), ("TEST", 6)):
        save_class_directories(tmp_path / "archive" / split, *generate_glyphs(count, 2, (8, 8, 1)), ["train", "car"])
    data = kc.data.load(tmp_path)
    assert {split: len(examples) for split, examples in data.examples.items()} == {
        "train": 20,
        "validation": 4,
        "test": 6,
    }
    assert kc.data.load(tmp_path / "archive" / "Train").class_names == data.class_names == ("car", "train")


def test_streamed_batches_equal_in_memory_batches(image_directory, monkeypatch):
    in_memory = kc.data.load(image_directory)
    monkeypatch.setattr(loading, "MAX_CACHED_BYTES", 0)
    streamed = kc.data.load(image_directory)
    assert isinstance(streamed.examples["train"].inputs, EncodedImages)
    for expected, actual in zip(in_memory.train, streamed.train, strict=True):
        assert all(map(np.array_equal, expected, actual, strict=True))


def augment_batch(x, **settings):
    random_values = np.random.default_rng(0).random((len(x), augmentation.TRANSFORM_UNIFORM_COUNT), "float32")
    return kc.data.Augmentation(**settings)(tf.constant(x, tf.float32), random_values).numpy()


def find_peak_coordinates(batch):
    return np.array([np.unravel_index(image.argmax(), image.shape)[:-1] for image in batch])


def test_geometric_augmentations_move_a_pixel_within_their_ranges():
    dot = np.zeros((200, 29, 29, 1))
    dot[:, 14, 24] = 1
    assert set((find_peak_coordinates(augment_batch(dot)) - (14, 24)).ravel()) == {-2, -1, 0, 1, 2}
    assert set(find_peak_coordinates(augment_batch(dot, shift=0, flip=True))[:, 1]) == {4, 24}
    rows, columns = (find_peak_coordinates(augment_batch(dot, shift=0, rotation=30)) - 14).T
    assert np.allclose(np.hypot(rows, columns), 10, atol=0.7) and (rows.min(), rows.max()) == (-5, 5)
    assert set(find_peak_coordinates(augment_batch(dot, shift=0, zoom=0.2))[:, 1]) == set(range(22, 27))


@pytest.mark.parametrize("shape", [(40, 2), (20, 20, 3), (10, 10, 10, 1)])
def test_random_erasing_fills_a_box_in_a_fraction_of_inputs(shape):
    x = np.random.default_rng(0).random((200, *shape), "float32")
    erased_fractions = (augment_batch(x, shift=0, erasing=0.5) != x).reshape(200, -1).mean(axis=1)
    assert 0.35 < np.mean(erased_fractions > 0) < 0.65 and erased_fractions.max() <= 0.5 ** (len(shape) - 1)


@pytest.mark.parametrize("shape", [(40, 2), (20, 12, 3), (10, 10, 10, 1)])
def test_cutmix_weights_labels_by_area(shape):
    y = np.arange(200) % 3
    examples = kc.data.Examples(np.multiply.outer(y, np.ones(shape, "float32")), y, shape)
    options = {"seed": 0, "epochs": range(1), "augmentation": kc.data.Augmentation(0, pasting=0.5), "num_classes": 4}
    [(x, mixed_labels)], [(shard_inputs, shard_labels)] = (
        examples.to_dataset(200, **options, shard=shard_slice) for shard_slice in np.s_[:, 1::2]
    )
    areas = np.eye(4)[x.numpy().astype(int).reshape(200, -1)].mean(axis=1)
    np.testing.assert_allclose(mixed_labels, areas, atol=1e-6)
    assert np.mean(areas.max(axis=1) < 1) == pytest.approx(0.5 * 2 / 3, abs=0.1)
    assert np.array_equal(shard_inputs, x[1::2]) and np.array_equal(shard_labels, mixed_labels[1::2])
