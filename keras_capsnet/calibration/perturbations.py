"""Random changes of calibration inputs. Each example has its own generator, so no result depends on the batching."""

import io
from collections.abc import Sequence

import numpy as np
from keras import ops
from PIL import Image

from keras_capsnet.ops import affine
from keras_capsnet.schema import InputSchema

type Generators = Sequence[np.random.Generator]

# Imperceptible changes. Levels are of 255.
_MAX_GAIN_CHANGE, _MAX_BRIGHTNESS_CHANGE, _MAX_NOISE_STD = 0.02, 4, 3
_BLUR_PROBABILITY, _BLUR_STD_RANGE = 0.3, (0.25, 0.45)  # blurring stands for less sensor noise
_JPEG_PROBABILITY, _JPEG_QUALITY_RANGE = 0.35, (70, 96)
_WARP_PROBABILITY = 0.7  # interpolation blurs, and later inputs are sharp


def change_imperceptibly(inputs: np.ndarray, schema: InputSchema, generators: Generators) -> np.ndarray:
    """Return images or volumes with a slightly different exposure, noise, sharpness and JPEG compression."""
    import scipy.ndimage  # slow to import, and not needed for prediction

    black, white = schema.black_and_white
    if white > 255 and schema.value_range:  # 16-bit images often use a fraction of their range
        white = max(schema.value_range[1], 255)
    level, results = (white - black) / 255, []
    for original, rng in zip((inputs - black) / level, generators, strict=True):
        values = original * (1 + _MAX_GAIN_CHANGE * rng.uniform(-1, 1)) + _MAX_BRIGHTNESS_CHANGE * rng.uniform(-1, 1)
        if rng.random() < _BLUR_PROBABILITY:
            values = scipy.ndimage.gaussian_filter(values, rng.uniform(*_BLUR_STD_RANGE), axes=range(values.ndim - 1))
        values = values + rng.uniform(0, _MAX_NOISE_STD) * rng.standard_normal(values.shape, "float32")
        if rng.random() < _JPEG_PROBABILITY and schema.accepts_image_files:
            values = values + _compute_jpeg_error(values, int(rng.integers(*_JPEG_QUALITY_RANGE)))
        results.append(values.clip(min(original.min(), 0), max(original.max(), 255)))
    return np.array(results, "float32") * level + black


def _compute_jpeg_error(image: np.ndarray, quality: int) -> np.ndarray:
    pixels, file = image.round().clip(0, 255).astype("uint8"), io.BytesIO()
    Image.fromarray(pixels if pixels.shape[-1] == 3 else pixels[..., 0]).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), "float32").reshape(image.shape) - pixels


def warp_randomly(
    images: np.ndarray, jitter: tuple[float, int, float], centers: np.ndarray, radius: float, generators: Generators
) -> tuple[np.ndarray, np.ndarray]:
    """Return rotated, shifted and zoomed `images`, and the rotations (N,) in degrees counterclockwise.

    Args:
        images: (N, height, width, channels).
        jitter: The maximum (degrees, shift in pixels, relative zoom).
        centers: (N, 2): each object's (x, y) in pixels from the top left corner.
        radius: The distance from the border, in pixels, within which the warp does not push a center outward.
        generators: One for each image.
    """
    degrees, shift, zoom = jitter
    samples = np.array([rng.uniform(-1, 1, 5) for rng in generators])
    is_warped = samples[:, 0] < 2 * _WARP_PROBABILITY - 1
    rotations, scales = is_warped * degrees * samples[:, 1], 1 + is_warped * zoom * samples[:, 2]
    half_size = np.array(images.shape[2:0:-1]) / 2
    moved = (centers - half_size) @ [1, 1j] * scales * np.exp(-1j * np.radians(rotations))
    moved, limits = np.c_[moved.real, moved.imag], np.maximum(abs(centers - half_size), half_size - radius)
    shifts = np.round(samples[:, 3:] * (shift + 0.499) + moved.clip(-limits, limits) - moved)
    rows, columns = (_get_padding_indices(size, max(images.shape[1:3]) // 2) for size in images.shape[1:3])
    transform = affine.create_transform(rotations, scale=scales[:, None], translation=shifts)
    warped = affine.warp_images(images[:, rows][:, :, columns], transform, "nearest", images.shape[1:3])
    return ops.convert_to_numpy(warped), rotations


def _get_padding_indices(size: int, padding: int) -> np.ndarray:
    """Reflect a narrow strip at each border repeatedly, because reflecting the whole image would copy the object."""
    width = max(size // 12, 1)
    depths = abs((np.arange(1, padding + 1) + width) % (2 * width) - width)
    return np.r_[depths[::-1], :size, size - 1 - depths]


def occlude_randomly(images: np.ndarray, centers: np.ndarray, radius: float, generators: Generators) -> np.ndarray:
    """Cover a half-plane or a quadrant within `radius` pixels of `centers` (N, 2) with a color or with background."""
    results, (rows, columns) = images.copy(), np.indices(images.shape[1:3])
    for image, (x, y), rng in zip(results, centers, generators, strict=True):
        points = (columns - x + 1j * (rows - y)) * np.exp(2j * np.pi * rng.random()) / radius
        mask = (points.real > rng.uniform(-0.2, 0.7)) & (points.imag > rng.choice([-np.inf, rng.uniform(-0.7, 0.1)]))
        fills = (
            rng.uniform(image.min(), image.max(), image.shape[-1]),
            np.median(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]), axis=0),
            np.roll(image, [size // 2 for size in mask.shape], (0, 1))[mask],
        )
        image[mask] = fills[rng.integers(len(fills))]
    return results
