"""Render test frames of cut-outs on photographs, with code that the detector's own scene composer does not share."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

FRAME_SIZE, OBJECT_COUNT, SCALE_RANGE = (640, 480), 10, (0.7, 1.4)
TEMPLATE_SIDE = 80  # the longer side of a template, so that ten fit in a frame
SUPERSAMPLING = 2
CONDITIONS = ("sound", "half_hidden", "quadrant_missing", "patches_swapped")


def load_templates(directory, split):
    """Return ten cut-outs by name. Settings were chosen on the "validation" ones, and the "test" ones are others."""
    paths = sorted(Path(directory, "cutouts").glob("*.png"))
    indices = np.random.default_rng(0).permutation(len(paths))[{"validation": slice(10), "test": slice(10, 20)}[split]]
    templates = {paths[index].stem: Image.open(paths[index]).convert("RGBA") for index in sorted(indices)}
    return {
        name: image.resize(
            [round(side * TEMPLATE_SIDE / max(image.size)) for side in image.size], Image.Resampling.LANCZOS
        )
        for name, image in sorted(templates.items())
    }


def list_backgrounds(directory, split):
    """Return half of the texture and flower photographs."""
    first = int(split == "test")
    return [sorted(Path(directory, name).rglob("*.jpg"))[first::2] for name in ("textures", "flowers")]


def render_background(rng, backgrounds):
    """Return a surface texture, or a mosaic of twelve photographs of flowers."""
    textures, flowers = backgrounds
    if rng.random() < 0.5:
        return Image.open(rng.choice(textures)).convert("RGB").resize(FRAME_SIZE, Image.Resampling.BICUBIC)
    mosaic = Image.new("RGB", FRAME_SIZE)
    for row, column in np.ndindex(3, 4):
        mosaic.paste(Image.open(rng.choice(flowers)).convert("RGB").resize((160, 160)), (160 * column, 160 * row))
    return mosaic


def damage_template(rng, template, condition):
    """Return the template with half or a quarter of its area removed, or with two patches on it swapped."""
    pixels = np.array(template)
    rows, columns = np.nonzero(pixels[..., 3] > 127)
    y, x = np.indices(pixels.shape[:2])
    if condition == "half_hidden":
        depth = np.exp(1j * rng.uniform(0, 2 * np.pi)) * (x + 1j * y)
        pixels[depth.real > np.median(depth.real[rows, columns]), 3] = 0
    elif condition == "quadrant_missing":
        is_half = (x > np.median(columns)) == rng.integers(2)
        pixels[is_half & ((y > np.median(rows[is_half[rows, columns]])) == rng.integers(2)), 3] = 0
    elif condition == "patches_swapped":
        side = round(0.35 * np.sqrt(len(rows)))  # each patch has an eighth of the object's area
        while True:
            corners = np.stack([rows, columns], axis=1)[rng.integers(len(rows), size=2)] - side // 2
            corners = corners.clip(0, np.array(pixels.shape[:2]) - side)
            if np.abs(corners[0] - corners[1]).max() >= side:
                break
        first, second = (np.s_[top : top + side, left : left + side] for top, left in corners)
        pixels[first], pixels[second] = pixels[second].copy(), pixels[first].copy()
    return Image.fromarray(pixels)


def render_frame(seed, templates, backgrounds, condition="sound"):
    """Return a uint8 frame, and the `class_id, x, y, angle, length` of its objects. `condition` changes no pose."""
    rng, damage_rng = np.random.default_rng(seed).spawn(2)
    frame, rows, images = np.asarray(render_background(rng, backgrounds), "float32"), [], list(templates.values())
    for cell in rng.permutation(12)[:OBJECT_COUNT]:
        class_id, angle, scale = (
            rng.integers(len(images)),
            rng.uniform(-180, 180),
            np.exp(rng.uniform(*np.log(SCALE_RANGE))),
        )
        corner, offset = 160 * np.array(divmod(cell, 4))[::-1], rng.uniform(62, 98, 2)
        image = damage_template(damage_rng, images[class_id], condition)
        step = np.exp(1j * np.radians(angle)) / (scale * SUPERSAMPLING)
        origin = complex(*image.size) / 2 - step * complex(*offset) * SUPERSAMPLING + 4 + 4j
        coefficients = step.real, -step.imag, origin.real, step.imag, step.real, origin.imag
        padded = image.crop((-4, -4, image.width + 4, image.height + 4)).convert("RGBa")
        layer = padded.transform(
            (160 * SUPERSAMPLING,) * 2, Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC
        )
        layer = np.asarray(layer.reduce(SUPERSAMPLING), "float32")
        region = frame[corner[1] : corner[1] + 160, corner[0] : corner[0] + 160]
        region += layer[..., :3] * rng.uniform(0.8, 1.15) - region * layer[..., 3:] / 255
        rows.append([class_id, *(corner + offset), angle, scale * image.width])
    gradient = 1 + rng.uniform(-0.2, 0.2) * np.linspace(-1, 1, FRAME_SIZE[0])[:, None]
    frame = frame * gradient * rng.uniform(0.7, 1.15) * rng.uniform(0.94, 1.06, 3) + rng.uniform(-15, 15)
    frame += rng.normal(0, rng.uniform(1, 7), frame.shape)
    Image.fromarray(frame.clip(0, 255).round().astype("uint8")).save(encoded := io.BytesIO(), "JPEG", quality=92)
    return np.asarray(Image.open(encoded)), np.array(rows, "float32")
