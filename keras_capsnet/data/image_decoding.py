"""Decoding of one image file: by Pillow, or by tifffile and imagecodecs where Pillow would drop bands or bits."""

import contextlib
import functools
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from keras_capsnet.preprocessing import windows
from keras_capsnet.schema.inputs import LUMA_WEIGHTS
from keras_capsnet.support.errors import UserError

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
MAX_PIXELS = 80_000_000
NEAR_WHITE_THRESHOLD = 0.9  # a transparent image that is brighter than this everywhere on white is composited on black
# imagecodecs raises subclasses of `RuntimeError`.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, IndexError, Image.DecompressionBombError)

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class ImageFile(NamedTuple):
    """The header of an image file."""

    size: tuple[int, int]  # height and width, as stored
    orientation: int  # the EXIF orientation that remains to be applied
    channel_count: int  # without a band that is tagged as alpha
    band_count: int  # with such a band, if the format also uses it for measurements
    is_16_bit: bool
    image: Any  # Pillow's image, unless `read_bands` is set
    read_bands: Callable[[], np.ndarray] | None = None  # returns uint8 or uint16 of shape (height, width, bands)

    @property
    def upright_size(self) -> tuple[int, ...]:
        return self.size[:: -1 if self.orientation > 4 else 1]


def open_image(content: bytes, full_depth: bool) -> ImageFile:
    """Parse the header. Without `full_depth`, Pillow reads every file: in 8-bit color, with any alpha as opacity."""
    file = _open_tiff(content) if full_depth and content[:4] in _TIFF_SIGNATURES else None
    file = file or _open_with_pillow(content, full_depth)
    if file.size[0] * file.size[1] > MAX_PIXELS:
        raise UserError(f"{file.size[1]}×{file.size[0]}, more than {MAX_PIXELS:,} pixels")
    return file


def _open_with_pillow(content: bytes, full_depth: bool) -> ImageFile:
    image, orientation = Image.open(io.BytesIO(content), formats=FORMATS), 1
    if image.mode == "F" or (image.format == "TIFF" and getattr(image, "n_frames", 1) > 1):
        raise UserError("multiple pages or floating-point values, unlike the other images")
    with contextlib.suppress(*DECODE_ERRORS):  # Pillow applies the orientation of a TIFF itself
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1
    count = 1 if Image.getmodebase(image.mode) == "L" else 3
    file = ImageFile(
        image.size[::-1],
        orientation if orientation in range(1, 9) else 1,
        count,
        count,
        image.mode.startswith("I"),
        image,
    )
    tile: Any = image.tile[0] if image.format == "PPM" and count == 3 else None
    if full_depth and tile and tile.codec_name != "raw" and tile.args[-1] > 255:  # the file's maximum value
        raise UserError("Netpbm color of more than 8 bits: save it as a PNG, or set full_depth=False")
    if full_depth and image.format == "PNG" and content[24] == 16 and content[25]:  # IHDR's bit depth and color type
        import imagecodecs

        count = 3 if content[25] & 2 else 1
        return file._replace(
            channel_count=count,
            band_count=count,
            is_16_bit=True,
            read_bands=functools.partial(imagecodecs.png_decode, content),
        )
    return file


def _open_tiff(content: bytes) -> ImageFile | None:
    """Return None for a color model that Pillow converts, such as a palette."""
    import tifffile

    file = tifffile.TiffFile(io.BytesIO(content))
    page: Any = file.pages.first
    if not _has_pixels(file):
        raise UserError("multiple pages, or signed or floating-point values, unlike the other images")
    if page.photometric not in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB) or page.bitspersample < 8:
        return None

    def read_bands() -> np.ndarray:
        return np.moveaxis(page.asarray(), page.axes.index("S"), -1) if "S" in page.axes else page.asarray()[..., None]

    band_count, orientation = page.samplesperpixel, int(page.tags.valueof("Orientation", 1))
    has_alpha = band_count in (2, 4) and any(page.extrasamples)
    size = page.imagelength, page.imagewidth
    return ImageFile(size, orientation, band_count - has_alpha, band_count, page.bitspersample > 8, None, read_bands)


def _has_pixels(file: Any) -> bool:
    """Return whether a TIFF is one grid of unsigned integers of up to 16 bits. Further pages may be its overviews."""
    page = file.pages.first
    is_single = not file.pages.is_multipage or all(other.shape != page.shape for other in file.pages[1:2])
    return is_single and page.dtype in ("bool", "uint8", "uint16")


def is_array_tiff(path: Path) -> bool:
    """Return whether `path` is a readable TIFF of several pages, or of values that have no black and white."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return False
    import tifffile

    with contextlib.suppress(*DECODE_ERRORS), tifffile.TiffFile(path) as file:
        return not _has_pixels(file)
    return False


def decode_image(
    file: ImageFile, shape: tuple[int, ...], transposed: bool, short_side: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return pixels from 0 to 255 with 1 or `shape[-1]` channels, oriented and resized, and their original size."""
    layers = _split_into_layers(file, shape[-1])
    for layer in layers if file.orientation != 1 else ():
        layer.getexif()[ExifTags.Base.Orientation] = file.orientation
        ImageOps.exif_transpose(layer, in_place=True)
    if transposed:
        layers = [layer.transpose(Image.Transpose.TRANSPOSE) for layer in layers]
    original_size = np.array(layers[0].size[::-1])
    height, width = shape[:2] if shape[0] else original_size.tolist()
    if short_side:
        if original_size.max() > windows.MAX_ASPECT_RATIO * original_size.min():
            raise UserError(f"{original_size[1]}×{original_size[0]}, an aspect ratio above {windows.MAX_ASPECT_RATIO}")
        height, width = map(int, windows.compute_scaled_size(original_size, short_side))
    if layers[0].size != (width, height):
        layers = [layer.resize((width, height), Image.Resampling.BILINEAR) for layer in layers]
    pixels = np.dstack(layers) if len(layers) > 1 else np.atleast_3d(np.asarray(layers[0]))  # type: ignore[arg-type]
    return pixels / 257 if file.is_16_bit else pixels, original_size


def _split_into_layers(file: ImageFile, channel_count: int) -> list[Image.Image]:
    """Return one 8-bit image, or a floating-point image for each channel."""
    image = file.image
    if file.read_bands or image.mode.startswith("I") or channel_count not in (1, 3):
        bands = (
            file.read_bands()
            if file.read_bands
            else np.atleast_3d(np.asarray(image if image.mode != "P" else image.convert()))
        )
        if not 0 <= bands.min() <= bands.max() <= 65535:
            raise UserError("values beyond 16 bits: save it as a TIFF or a .npy array")
        if bands.dtype != "uint8" or bands.shape[-1] != channel_count or channel_count not in (1, 3):
            bands = _select_channels(bands.astype("float32"), file, channel_count)
            return [Image.fromarray(np.ascontiguousarray(band)) for band in np.moveaxis(bands, -1, 0)]
        return [Image.fromarray(bands[..., 0] if channel_count == 1 else bands)]
    image.load()
    if image.has_transparency_data:
        image = _composite_on_background(image.convert("RGBA"))
    mode = "L" if channel_count == 1 else "RGB"
    return [image if image.mode in ("L", mode) else image.convert(mode)]


def _select_channels(bands: np.ndarray, file: ImageFile, channel_count: int) -> np.ndarray:
    """Return all bands if there are `channel_count`. Otherwise composite any alpha, and convert color to gray."""
    if bands.shape[-1] == channel_count:
        return bands
    if channel_count not in (1, 3) or file.channel_count not in (1, 3):
        raise UserError(f"{bands.shape[-1]} bands, where the input has {channel_count} channels")
    if bands.shape[-1] > file.channel_count:
        white = 65535 if file.is_16_bit else 255
        on_black = bands[..., :-1] * (alpha := bands[..., -1:] / white)
        on_white = on_black + white * (1 - alpha)
        bands = on_black if on_white.min() > white * NEAR_WHITE_THRESHOLD and alpha.any() else on_white
    return bands @ LUMA_WEIGHTS if bands.shape[-1] > channel_count else bands


def _composite_on_background(image: Image.Image) -> Image.Image:
    """Composite an RGBA image on white, or on black if its foreground would be invisible on white."""
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    is_invisible = np.asarray(on_white).min() > 255 * NEAR_WHITE_THRESHOLD and image.getchannel("A").getbbox()
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image) if is_invisible else on_white


def has_measurement_in_alpha(file: ImageFile) -> bool:
    """Return whether an alpha band is mostly between opaque and transparent, as no cut-out's is."""
    if file.image is None or file.image.mode not in ("RGBA", "LA"):
        return False
    with contextlib.suppress(*DECODE_ERRORS):  # which `decode_image` reports
        counts = file.image.getchannel("A").histogram()
        return 2 * (counts[0] + counts[255]) < sum(counts)
    return False
