"""Template photographs: one part in each image, on a transparent or plain background."""

import collections
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageOps

from keras_capsnet.data import image_decoding
from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.inference import layouts, names
from keras_capsnet.data.readers import listing
from keras_capsnet.data.readers.objects import matting
from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError, raise_as_user_error

MAX_CLASSES, MAX_PHOTOGRAPHS = 256, 1_000
_GRAY_TOLERANCE = 3  # the difference between channels that lossy compression adds
_FRAMES_HINT = "Templates are photographs of single parts; frames need annotations (objects.csv, YOLO or COCO)."


def read_templates(path: Path) -> dict[str, list[np.ndarray]]:
    """Read the photographs of each class, and separate the parts from their backgrounds.

    Args:
        path: A directory of `<class>.png` files or of class directories, or one image file.

    Returns:
        For each class, in sorted order, upright and uncropped uint8 arrays (height, width, channels + 1) with straight
        alpha last. `channels` is 1 if every photograph is gray, and otherwise 3.

    Raises:
        UserError: If an image is unreadable or blank, or if there are none or too many.
    """
    files = _list_photographs(path)
    all_files = [str(file) for class_files in files.values() for file in class_files]
    if not files:
        raise UserError(f"{path} contains no images. {_FRAMES_HINT}")
    if len(files) > MAX_CLASSES or len(all_files) > MAX_PHOTOGRAPHS:
        raise UserError(
            f"{path} has {len(all_files):,} photographs of {len(files):,} classes; the limits are {MAX_PHOTOGRAPHS:,} "
            f"and {MAX_CLASSES}. {_FRAMES_HINT}"
        )
    shapes = EncodedImages(np.array(all_files, object), full_depth=False).metadata.shapes
    memory.require_capacity(8.0 * shapes[:, :2].prod(axis=1).sum(), f"Reading {path}", "Downscale the photographs.")
    results = {name: list(map(_read_photograph, files[name])) for name in sorted(files)}
    is_gray = all(is_gray for each in results.values() for _, is_gray in each)
    return {
        name: [pixels[..., 1::2].copy() if is_gray else pixels for pixels, _ in each] for name, each in results.items()
    }


def _list_photographs(path: Path) -> dict[str, list[Path]]:
    if not path.is_dir():
        return {path.stem: [path]}
    if not any(listing.has_image_suffix(entry.name) for entry in listing.list_entries(path)):
        path = layouts.find_content_root(path)
    files = collections.defaultdict(list)
    for entry in listing.list_entries(path):
        if entry.is_dir() and names.is_split_name(entry.name):
            raise UserError(f"{entry} is named like a split, but has no object annotations. {_FRAMES_HINT}")
        for file in listing.walk_files(entry) if entry.is_dir() else [entry]:
            if listing.has_image_suffix(file.name):
                files[entry.stem if file == entry else entry.name].append(file)
    return files


def _read_photograph(path: Path) -> tuple[np.ndarray, bool]:
    """Return RGBA pixels, and whether the photograph is gray."""
    with raise_as_user_error(f"Cannot read {path}", *image_decoding.DECODE_ERRORS):
        file = image_decoding.open_image(path.read_bytes(), full_depth=False)
        ImageOps.exif_transpose(image := file.image, in_place=True)
        if file.is_16_bit:
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype("uint8"))
        image = image.convert("RGBA")
    red, green, blue, alpha = image.split()
    is_gray = not any(
        any(ImageChops.difference(green, band).histogram(alpha)[_GRAY_TOLERANCE + 1 :]) for band in (red, blue)
    )
    pixels = np.array(image) if any(alpha.histogram()[:128]) else matting.remove_background(image)
    if pixels is None or not pixels[..., 3].any():
        raise UserError(f"{path} is blank: no object differs from its background. Replace or remove it.")
    return pixels, is_gray
