"""Synthetic clutter, in front of which a part is taught when the user has no photographs of empty scenes."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

TEXTURE_SIZE = 192


def generate_texture(rng: np.random.Generator, colors: np.ndarray) -> np.ndarray:
    """Return a random RGB image from 0 to 255, in part of the `colors` (n, 3), so that color alone finds no object.

    It is a dead leaves image, whose overlapping shapes of power-law sizes have the statistics of photographs.

    References:
        Lee, Mumford and Huang, "Occlusion Models for Natural Images" (2001).

        Baradad et al., "Learning to See by Looking at Noise" (2021).
    """
    size, count = 2 * TEXTURE_SIZE, int(np.exp(rng.uniform(1, 7)))
    gray = rng.uniform(0, 255, (12, 1))
    palette = gray + rng.random() * (rng.uniform(0, 255, (12, 3)) - gray)
    palette = np.where(rng.random((12, 1)) < rng.random() * 0.7, rng.choice(colors, 12), palette)
    palette = palette[rng.integers(rng.integers(2, 13), size=count + 1)] * rng.uniform(0.7, 1.2, (count + 1, 1))
    fills = list(map(tuple, palette.clip(0, 255).astype(int).tolist()))
    image = Image.new("RGB", (size, size), fills.pop())
    draw = ImageDraw.Draw(image)
    radii = np.sort(
        np.minimum(rng.uniform(0.5, 1.5) * size / np.sqrt(count + 30) * rng.pareto(1.5, count) + 3, size / 2)
    )[::-1]
    for radius, fill in zip(radii, fills, strict=True):
        angles = np.sort(rng.uniform(0, 2 * np.pi, rng.choice([3, 4, 6, 24])))
        outline = (np.cos(angles) + 1j * np.sin(angles) * rng.random() ** 1.5) * rng.uniform(0.85, 1.15, len(angles))
        points = outline * radius * np.exp(1j * rng.uniform(0, np.pi)) + complex(*rng.uniform(0, size, 2))
        draw.polygon(points.view(float).tolist(), fill)
    image = image.reduce(2).filter(ImageFilter.GaussianBlur(float(rng.choice([0, 0, 0.7, 1.5, 3]))))
    shading = _generate_noise(rng)[..., None]
    if rng.random() < 0.2:  # a periodic pattern, as of a belt or a fabric
        waves = [np.sin(np.indices(shading.shape[:2]).T @ rng.normal(0, 0.5, 2)) for _ in range(rng.integers(1, 3))]
        shading += np.tanh(3 * np.prod(waves, axis=0))[..., None] * rng.uniform(0.5, 2)
    return (np.asarray(image) * np.exp(shading * 0.35 * rng.random() ** 2) + shading * rng.uniform(0, 6)).clip(0, 255)


def _generate_noise(rng: np.random.Generator) -> np.ndarray:
    """Return noise of unit variance, with a random power-law spectrum and anisotropy."""
    rotated = (np.fft.rfftfreq(TEXTURE_SIZE) + 1j * np.fft.fftfreq(TEXTURE_SIZE)[:, None]) * np.exp(
        1j * rng.uniform(0, np.pi)
    )
    frequencies = np.hypot(rotated.real * rng.choice([1, 1, 3, 10]), rotated.imag)
    spectrum = (
        rng.normal(size=(*frequencies.shape, 2))
        @ [1, 1j]
        / (frequencies + rng.uniform(0.01, 0.1)) ** rng.uniform(0.8, 2.5)
    )
    noise = np.fft.irfft2(spectrum)
    return (noise - noise.mean()) / noise.std()
