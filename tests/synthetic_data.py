"""Easily learned synthetic datasets, and helpers that write them to disk."""

import numpy as np
from PIL import Image, ImageDraw


def generate_glyphs(count, num_classes, shape=(32, 32, 3), seed=0):
    """Return (uint8 images, labels). Each class is a block pattern with a random color and position, over noise."""
    *grid, channels = shape
    patterns = np.random.default_rng(0).random((num_classes, *[4] * len(grid))) > 0.5
    patterns = np.kron(patterns, np.ones([max(size * 3 // 16, 1) for size in grid]))
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % num_classes
    images = rng.uniform(0, 40, (count, *shape))
    for image, pattern in zip(images, patterns[labels], strict=True):
        corner = [rng.integers(size - pattern_size + 1) for size, pattern_size in zip(grid, pattern.shape, strict=True)]
        window = tuple(
            slice(start, start + pattern_size) for start, pattern_size in zip(corner, pattern.shape, strict=True)
        )
        image[window] += pattern[..., None] * rng.uniform(100, 215, channels)
    return images.astype("uint8"), labels


def generate_sinusoids(count, num_classes, shape, seed=0):
    """Return (inputs, labels), roughly standardized.

    Class k is a sinusoid of k + 2 periods along the first axis, with a random phase and additive noise.
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % num_classes
    phases = 2 * np.pi * ((labels[:, None] + 2) * np.arange(shape[0]) / shape[0] + rng.random((count, 1)))
    values = np.sin(phases).reshape(count, -1, *[1] * (len(shape) - 1)) + rng.normal(0, 0.2, (count, *shape))
    return values.astype("float32"), labels


def save_class_directories(root, images, labels, names, extension="png"):
    """Write each image to `root/<names[label]>/<index>.<extension>`, and return `root`."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / names[label] / f"{index}.{extension}")
    return root


def save_npz(path, count=96, num_classes=3, shape=(8, 8, 1)):
    x, y = generate_glyphs(count, num_classes, shape)
    np.savez(path, x=x, y=y)
    return path


def draw_part():
    """Return an RGBA photograph of a key, 60 × 28 pixels, without any symmetry."""
    image = Image.new("RGBA", (240, 112))
    draw = ImageDraw.Draw(image)
    draw.rectangle((80, 40, 235, 68), (200, 200, 210, 255))
    draw.polygon([(170, 68), (185, 100), (205, 75), (230, 105), (235, 68)], (230, 150, 40, 255))
    draw.ellipse((4, 4, 108, 108), (220, 190, 60, 255))
    draw.ellipse((24, 24, 56, 56), (150, 30, 30, 255))
    return image.reduce(4)
