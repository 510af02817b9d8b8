"""The image decoder of `predict_bytes`: the Pillow pipeline of `data/image_decoding.py`, as a TensorFlow graph."""

import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from keras_capsnet.data.image_decoding import MAX_PIXELS, NEAR_WHITE_THRESHOLD
from keras_capsnet.preprocessing.windows import MAX_ASPECT_RATIO, Windows, compute_scaled_size, extract_windows
from keras_capsnet.schema import InputSchema

# TensorFlow's decoders ignore EXIF data. It follows one of these markers in JPEG, PNG and WebP. \C matches any byte.
_EXIF_PATTERN = r"^\C*?(?:Exif\x00\x00|eXIf|EXIF\C{4})((?:MM\x00\*|II\*\x00)\C*)$|^\C*$"
_ORIENTATION_PATTERN = (
    r"^(?:\C{12})*?(?:\x01\x12\x00\x03\x00{3}\x01\x00([\x01-\x08])|\x12\x01\x03\x00\x01\x00{3}([\x01-\x08]))\C*$|^\C*$"
)
_METADATA_SEARCH_BYTES = 2**17  # at each end of a file


def decode_batch(encoded: tf.Tensor, input_schema: InputSchema) -> Windows:
    """Decode the image files `encoded` (batch,) to float32 pixels in [0, 255], with EXIF orientation and alpha applied.

    Each image gives one window, or several if `input_schema.short_side` is set, in batch order. Under `variable_size`
    the windows keep their resolution, and are padded to the largest. In a batch of one, a
    file that cannot be decoded raises the decoder's error. In a larger batch it gives a window of NaN, because the
    server may have batched it with other clients' requests.
    """
    file_count, orientations = tf.size(encoded), _read_orientations(encoded)
    signature = [tf.TensorSpec((), dtype) for dtype in (tf.string, tf.int32, tf.int32)]
    decode_file = tf.function(functools.partial(_decode_file, input_schema), input_signature=signature, autograph=False)

    def create_invalid_windows(indices: tf.Tensor, window_shape: Any) -> Windows:
        shapes = [(tf.size(indices), *shape) for shape in (input_schema.resolve_shape(window_shape), (2,), (2,))]
        return Windows(tf.fill(shapes[0], math.nan), tf.zeros(shapes[1]), tf.ones(shapes[2]), indices)

    def decode_files() -> Windows:
        # Only tf.data can catch an error inside a graph.
        files = tf.data.Dataset.from_tensor_slices((encoded, orientations, tf.range(file_count)))
        decoded = files.map(decode_file, num_parallel_calls=4).ignore_errors().unbatch()
        # The sentinel keeps the batch non-empty if every file fails.
        sentinel = tf.data.Dataset.from_tensor_slices(create_invalid_windows(file_count[None], (1, 1)))
        decoded = decoded.concatenate(sentinel)
        batches = (
            decoded.padded_batch(tf.cast(file_count, tf.int64) + 1)
            if input_schema.variable_size
            else decoded.batch(2**31)
        )
        batch = Windows(*(field[:-1] for field in batches.get_single_element()))
        is_missing = tf.math.unsorted_segment_sum(batch.image_indices * 0 + 1, batch.image_indices, file_count) == 0
        field_pairs = zip(
            batch,
            create_invalid_windows(
                tf.boolean_mask(tf.range(file_count), is_missing), tf.unstack(tf.shape(batch.pixels)[1:])
            ),
            strict=True,
        )
        merged = Windows(*(tf.concat(pair, axis=0) for pair in field_pairs))
        _, order = tf.math.top_k(-merged.image_indices, tf.size(merged.image_indices))  # a stable sort
        return Windows(*(tf.gather(field, order) for field in merged))

    return tf.cond(file_count == 1, lambda: decode_file(encoded[0], orientations[0], 0), decode_files)


def _slice_bytes(content: tf.Tensor, start: tf.Tensor | int, size: tf.Tensor | int) -> tf.Tensor:
    """Return `size` bytes from `start`, which is clipped to the string because `tf.strings.substr` would fail."""
    length = tf.strings.length(content)
    return tf.strings.substr(content, tf.clip_by_value(start + 0 * length, 0, length), size + 0 * length)


def _read_integer(
    content: tf.Tensor, start: tf.Tensor | int, size: int, little_endian: tf.Tensor | bool = True
) -> tf.Tensor:
    digits = tf.cast(tf.io.decode_raw(_slice_bytes(content, start, size), tf.uint8, fixed_length=size), tf.int32)
    powers = [256**index for index in range(size)]
    return tf.where(little_endian, tf.reduce_sum(digits * powers, -1), tf.reduce_sum(digits * powers[::-1], -1))


def _read_orientations(encoded: tf.Tensor) -> tf.Tensor:
    """Return each file's EXIF orientation, from 1 (the default) to 8.

    Only the 12-byte entries of the first image file directory (IFD0) are searched. A later one describes the thumbnail.
    """
    tail_start = tf.maximum(tf.strings.length(encoded) - _METADATA_SEARCH_BYTES, _METADATA_SEARCH_BYTES)
    head = _slice_bytes(encoded, 0, _METADATA_SEARCH_BYTES)
    tail = _slice_bytes(encoded, tail_start, _METADATA_SEARCH_BYTES)
    exif = tf.strings.regex_replace(head + tail, _EXIF_PATTERN, r"\1", replace_global=False)
    is_little_endian = _slice_bytes(exif, 0, 1) == "I"
    ifd_offset = _read_integer(exif, 4, 4, is_little_endian)
    entries = _slice_bytes(exif, ifd_offset + 2, 12 * _read_integer(exif, ifd_offset, 2, is_little_endian))
    orientation_byte = tf.strings.regex_replace(entries, _ORIENTATION_PATTERN, r"\1\2", replace_global=False)
    return tf.maximum(_read_integer(orientation_byte, 0, 1), 1)


def _decode_file(input_schema: InputSchema, encoded: tf.Tensor, orientation: tf.Tensor, index: tf.Tensor) -> Windows:
    decoders = {b"\x89P": _decode_png, b"\xff\xd8": _decode_jpeg, b"BM": _decode_bmp, b"GI": _decode_gif}
    matches = tf.concat([_slice_bytes(encoded, 0, 2) == list(decoders), [True]], axis=0)
    branches = [lambda decoder=decoder: decoder(encoded) for decoder in (*decoders.values(), _decode_generic)]
    image = tf.switch_case(tf.argmax(matches, output_type=tf.int32), branches)
    image.set_shape((None, None, None))
    size = tf.cast(tf.shape(image)[:2], tf.float32)
    image = tf.cond(tf.shape(image)[-1] % 2 == 0, lambda: _composite_alpha(image), lambda: image)
    size, scaled_size = tf.where(orientation > 4, size[::-1], size), tf.constant(input_schema.grid)
    if input_schema.short_side:
        is_allowed = tf.reduce_max(size) <= MAX_ASPECT_RATIO * tf.reduce_min(size)
        message = f"The image has an aspect ratio above {MAX_ASPECT_RATIO}."
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_allowed, data=[message])]):
            scaled_size = tf.cast(compute_scaled_size(size, input_schema.short_side), tf.int32)
    if not input_schema.variable_size:
        image = tf.image.resize(image, tf.where(orientation > 4, scaled_size[::-1], scaled_size), antialias=True)
    image = tf.cond(orientation > 1, lambda: _apply_orientation(image, orientation), lambda: image)
    if input_schema.shape[-1] == 1:
        image = tf.cond(tf.shape(image)[-1] == 3, lambda: tf.image.rgb_to_grayscale(image), lambda: image)
    image *= tf.fill(input_schema.shape[-1:], 255.0)
    if input_schema.short_side:
        return extract_windows(image, size, input_schema.shape, index)
    pixels = tf.reshape(image, (-1, *input_schema.resolve_shape(tf.unstack(tf.shape(image), 3))))
    return Windows(pixels, tf.zeros((1, 2)), (size / input_schema.grid)[None], index[None])


# Each format's decoder returns values in [0, 1]. Alpha, if present, is the second or fourth channel.


def _decode_generic(encoded: tf.Tensor) -> tf.Tensor:
    """Decode an 8-bit format whose TensorFlow decoder enforces its own size limit."""
    return tf.cast(tf.io.decode_image(encoded, expand_animations=False), tf.float32) / 255


def _decode_jpeg(encoded: tf.Tensor) -> tf.Tensor:
    with _assert_pixel_limit(tf.image.extract_jpeg_shape(encoded)[:2]):
        # TensorFlow's default DCT method can differ from other decoders by tens of intensity levels.
        return tf.cast(tf.io.decode_jpeg(encoded, dct_method="INTEGER_ACCURATE"), tf.float32) / 255


def _decode_png(encoded: tf.Tensor) -> tf.Tensor:
    """Decode at the full depth of 8 or 16 bits. A tRNS chunk takes effect only if four channels are requested."""

    def decode_channels(channel_count: int) -> tf.Tensor:
        return tf.io.decode_image(encoded, channel_count, tf.float32, expand_animations=False)

    head = _slice_bytes(encoded, 0, _METADATA_SEARCH_BYTES)
    has_trns_chunk = tf.strings.regex_full_match(head, r"\C*?tRNS\C*?IDAT\C*")
    with _assert_pixel_limit(tf.stack([_read_integer(encoded, start, 4, little_endian=False) for start in (16, 20)])):
        return tf.cond(has_trns_chunk, lambda: decode_channels(4), lambda: decode_channels(0))


def _decode_bmp(encoded: tf.Tensor) -> tf.Tensor:
    """Correct TensorFlow's decoder, which returns palette indices as gray levels and a padding byte as alpha."""
    image = _decode_generic(encoded)

    def apply_palette() -> tf.Tensor:
        palette_bytes = _slice_bytes(encoded, 14 + _read_integer(encoded, 14, 4), 1024)
        palette = tf.io.decode_raw(palette_bytes, tf.uint8, fixed_length=1024)
        colors = tf.cast(tf.reshape(palette, (256, 4))[:, 2::-1], tf.float32) / 255
        return tf.gather(colors, tf.cast(tf.round(255 * image[..., 0]), tf.int32))

    has_alpha = (
        (_read_integer(encoded, 14, 4) >= 56)  # the header size
        & (_read_integer(encoded, 30, 4) == 3)  # the compression method BI_BITFIELDS
        & (_read_integer(encoded, 66, 4) != 0)  # the alpha mask
    )
    return tf.cond(_read_integer(encoded, 28, 2) == 8, apply_palette, lambda: image[..., : tf.where(has_alpha, 4, 3)])


def _decode_gif(encoded: tf.Tensor) -> tf.Tensor:
    """Decode with an alpha channel. TensorFlow's decoder returns transparent pixels as black.

    They are the pixels that change when the file is decoded again with the transparent color set to opaque white.
    """
    image, flags = _decode_generic(encoded), _read_integer(encoded, 10, 1)
    palette_end = 13 + (flags // 128) * tf.bitwise.left_shift(6, flags % 8)
    blocks = tf.io.decode_raw(_slice_bytes(encoded, palette_end, 4096), tf.uint8, fixed_length=4096)
    is_control_extension = (blocks[:-2] == 0x21) & (blocks[1:-1] == 0xF9) & (blocks[2:] == 4)
    control_offset = palette_end + tf.argmax(is_control_extension, output_type=tf.int32) + 3

    def read_color_offset() -> tf.Tensor:
        return 13 + 3 * _read_integer(encoded, control_offset + 3, 1)

    def add_alpha() -> tf.Tensor:
        color_offset = read_color_offset()
        segments = [
            _slice_bytes(encoded, 0, color_offset),
            b"\xff" * 3,  # white
            _slice_bytes(encoded, color_offset + 3, control_offset - color_offset - 3),
            b"\0",  # clears the transparency flag
            _slice_bytes(encoded, control_offset + 1, 2**30),
        ]
        opaque = _decode_generic(tf.strings.join(segments))
        return tf.concat([image, tf.cast(tf.reduce_all(opaque == image, -1, keepdims=True), tf.float32)], axis=-1)

    has_transparency = tf.reduce_any(is_control_extension) & (_read_integer(encoded, control_offset, 1) % 2 == 1)
    return tf.cond(has_transparency & (read_color_offset() < palette_end), add_alpha, lambda: image)


def _assert_pixel_limit(size: tf.Tensor) -> AbstractContextManager[None]:
    is_within_limit = tf.reduce_prod(tf.cast(size, tf.int64)) <= MAX_PIXELS
    message = f"The image has more than {MAX_PIXELS:,} pixels."
    return tf.control_dependencies([tf.raw_ops.Assert(condition=is_within_limit, data=[message])])


def _composite_alpha(image: tf.Tensor) -> tf.Tensor:
    """Composite `image` over white, or over black if its foreground would be invisible on white."""
    alpha = image[..., -1:]
    on_black = image[..., :-1] * alpha
    on_white = on_black + 1 - alpha
    return tf.where((tf.reduce_min(on_white) > NEAR_WHITE_THRESHOLD) & (tf.reduce_max(alpha) > 0), on_black, on_white)


def _apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Undo an EXIF orientation: 1 to 4 are the four combinations of flips, and 5 to 8 add a transposition."""
    image = tf.cond(orientation > 4, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
    flips = tf.gather([[False, False], [False, True], [True, True], [True, False]], (orientation - 1) % 4)
    return tf.reverse(image, tf.where(flips)[:, 0])
