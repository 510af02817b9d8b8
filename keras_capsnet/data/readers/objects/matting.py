"""Alpha matting of one object on a plain background.

The object is segmented in a downscaled copy. Along its outline, each pixel of the original is then solved for
`pixel = alpha * foreground + (1 - alpha) * background`, with the two colors taken from its neighborhood.
"""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

_WORKING_SIDE = 512
_MIN_TOLERANCE, _MAX_NOISE = 4.0, 12.0  # in 8-bit levels
_MIN_BORDER_FRACTION = 0.3  # of the border that must show the background
_MIN_MAIN_FRACTION = 0.7  # of the foreground that must be one object; the print on a label is many
_MIN_SHADOW_GAIN = 0.45
_MAX_EDGE_WIDTH, _MIN_HOLE_AREA = 4, 12  # in working pixels
_SQUARE = np.ones((3, 3), bool)
# Luma and half of the chroma, which JPEG stores at a lower resolution.
_COLOR_WEIGHTS = np.array([[0.299, 0.587, 0.114], [-0.084, -0.166, 0.25], [0.25, -0.209, -0.041]], "float32").T


def remove_background(image: Image.Image) -> np.ndarray | None:
    """Return the opaque RGBA `image` as uint8 (height, width, 4) with straight alpha, or None if it is blank."""
    factor = math.ceil(max(image.size) / _WORKING_SIDE)
    colors = np.asarray(image.convert("RGB").reduce(factor), "float32")
    pixels = np.array(image)
    pixels[..., 3] = 255
    if min(colors.shape[:2]) < 4:
        return pixels if np.ptp(colors, axis=(0, 1)).any() else None
    smooth = _blur(colors, 0.7)
    background, tolerance = _fit_background(smooth)
    if background is None:
        return pixels
    mask = _segment(colors, smooth, background, tolerance)
    if not mask.any():
        return None
    if not mask.all():
        _solve_edge(pixels, factor, colors, background, mask, tolerance)
    return pixels


def _blur(values: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(values, sigma, axes=(0, 1), truncate=3, mode="nearest")


def _measure(differences: np.ndarray) -> np.ndarray:
    """Return the magnitudes (...) of RGB differences (..., 3)."""
    weighted = differences @ _COLOR_WEIGHTS
    return np.sqrt(np.einsum("...c,...c", weighted, weighted))


def _fit_background(colors: np.ndarray) -> tuple[np.ndarray | None, float]:
    """Return a quadratic surface through the border's plain part, or None, and the distance that noise stays within."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side, dtype="float32") for side in colors.shape[:2]), indexing="ij")
    basis = np.stack([np.ones_like(x), x, y, x * y, x * x, y * y], axis=-1)
    is_border = np.ones(x.shape, bool)
    is_border[1:-1, 1:-1] = False
    samples, terms = colors[is_border], basis[is_border]
    # RANSAC over planes. Corners count more, because a tightly cropped object reaches them last.
    weights = 0.25 + np.abs(terms[:, 3]) ** 2
    triples = np.random.default_rng(0).choice(len(samples), (96, 3), p=weights / weights.sum(dtype=float))
    planes = terms[:, :3] @ (np.linalg.pinv(terms[triples, :3]) @ samples[triples])
    distances = _measure(planes - samples)
    best = distances[(np.exp(-distances / _MIN_TOLERANCE) @ weights).argmax()]
    is_inlier = best <= max(2 * np.quantile(best, _MIN_BORDER_FRACTION), _MIN_TOLERANCE)
    for _ in range(8):
        ridge = np.diag([0, 0.01, 0.01, 0.1, 0.1, 0.1])
        coefficients = np.linalg.solve(
            terms[is_inlier].T @ terms[is_inlier] + ridge, terms[is_inlier].T @ samples[is_inlier]
        )
        distances = _measure(terms @ coefficients - samples)
        noise = float(np.median(distances[is_inlier]))
        is_inlier = distances <= (tolerance := max(4 * noise, _MIN_TOLERANCE))
    if noise > _MAX_NOISE / 2 or is_inlier.mean() < _MIN_BORDER_FRACTION:
        return None, tolerance
    # A vignette has a curvature that the border alone does not determine, so refit to all that matches.
    for _ in range(3):
        is_match = _measure(basis[::3, ::3] @ coefficients - colors[::3, ::3]) <= tolerance / 2
        all_terms = np.concatenate([terms[is_inlier], basis[::3, ::3][is_match]]).astype(float)
        all_samples = np.concatenate([samples[is_inlier], colors[::3, ::3][is_match]])
        coefficients = np.linalg.solve(all_terms.T @ all_terms + ridge, all_terms.T @ all_samples)
    return basis @ coefficients.astype("float32"), tolerance


def _average_by_region(values: np.ndarray, regions: np.ndarray, where: np.ndarray) -> np.ndarray:
    """Return the mean of `values[where]` for each index in `regions`."""
    count = regions.max() + 1
    return np.bincount(regions[where], values[where], count) / np.maximum(
        np.bincount(regions[where], minlength=count), 1
    )


def _segment(colors: np.ndarray, smooth: np.ndarray, background: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the object's mask, which includes its partly covered pixels. It is all True if there are many objects."""
    distance = _measure(smooth - background)
    mask = distance > tolerance
    regions, _ = ndimage.label(mask, _SQUARE)
    mask &= np.bincount(regions[distance > 2 * tolerance], minlength=regions.max() + 1)[regions] > 2
    if not mask.any():
        return mask
    shadow = _find_shadow(colors, smooth, background, mask, tolerance)
    shadow &= shadow.sum() < 0.8 * mask.sum()  # otherwise it is an object out of focus
    mask &= ~shadow
    clusters, _ = ndimage.label(ndimage.maximum_filter(mask, 3), _SQUARE)
    areas = np.bincount(clusters[mask])
    if areas.max() < _MIN_MAIN_FRACTION * areas.sum():
        return np.ones_like(mask)
    mask &= np.append(areas >= 0.02 * areas.max(), False)[np.minimum(clusters, len(areas))]  # without dust
    return mask | _find_enclosed_parts(_measure(colors - background), mask, shadow, tolerance)


def _find_shadow(
    colors: np.ndarray, smooth: np.ndarray, background: np.ndarray, mask: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return the regions that have the background's hue, and fade into it without an edge."""
    gain = (smooth * background).sum(axis=-1) / np.maximum((background**2).sum(axis=-1), 1)
    has_hue = _measure(smooth - gain[..., None] * background) < tolerance + 10 * np.abs(1 - gain)
    luma = colors @ _COLOR_WEIGHTS[:, 0]
    fine, coarse = (ndimage.gaussian_gradient_magnitude(luma, sigma, mode="nearest") for sigma in (0.8, 2.0))
    is_ridge = fine > 0.4 * ndimage.maximum_filter(fine, 7)
    is_edge = ndimage.binary_dilation(is_ridge & (fine > 1.3 * coarse + 0.4 * tolerance))
    is_soft = mask & has_hue & (gain > _MIN_SHADOW_GAIN) & (gain < 1.15) & ~is_edge
    regions, _ = ndimage.label(is_soft)
    outline = is_soft & ~ndimage.binary_erosion(is_soft, border_value=1)
    contact = _average_by_region(ndimage.binary_dilation(~mask), regions, outline)
    is_colored = np.ptp(background.mean(axis=(0, 1))) > 10 * tolerance  # the hue alone then identifies a shadow
    return is_soft & (contact > (0 if is_colored else 0.2))[regions]


def _find_enclosed_parts(distance: np.ndarray, mask: np.ndarray, shadow: np.ndarray, tolerance: float) -> np.ndarray:
    """Return the enclosed regions that are no holes. A hole varies no more than the background, and has a sharp rim."""
    regions, count = ndimage.label(~mask)
    is_outside = np.zeros(count + 1, bool)
    is_outside[np.concatenate([regions[0], regions[-1], regions[:, 0], regions[:, -1]])] = True
    is_outside[0] = False
    outside, is_rim = is_outside[regions], ~mask & ndimage.binary_dilation(mask)
    if not outside.any():
        return ~mask
    has_shadow = shadow[outside & is_rim].sum() > 0.2 * (outside & is_rim).sum()
    level = _average_by_region(distance, regions, ~mask)
    is_plain = has_shadow | (level < 1.5 * distance[outside & ~shadow].mean() + 0.25 * tolerance)
    near, far = (ndimage.maximum_filter(distance, size) for size in (7, 15))
    is_sharp = _average_by_region(near / np.maximum(far, 1), regions, is_rim) > 0.65
    has_contrast = _average_by_region(near - distance, regions, is_rim) > 4 * tolerance
    is_large = np.bincount(regions.ravel()) >= _MIN_HOLE_AREA
    return ~(is_outside | (is_plain & is_sharp & has_contrast & is_large))[regions]


def _solve_edge(
    pixels: np.ndarray, factor: int, colors: np.ndarray, background: np.ndarray, mask: np.ndarray, tolerance: float
) -> None:
    """Write alpha and the outline's unmixed colors to `pixels`, which is `factor` times as large as `mask`."""
    outside = ~mask
    weights = outside.astype("float32")[..., None]
    background = background + _blur(weights * (colors - background), 2) / (_blur(weights, 2) + 1e-4)  # with shadows
    distance = _measure(colors - background)
    # The mask exceeds a strong edge by the radius of its blur, and by the ringing of JPEG.
    is_covered = mask & (distance > 0.6 * tolerance + 0.08 * ndimage.maximum_filter(distance, 5))
    for _ in range(3):
        outside |= ndimage.binary_dilation(outside) & ~is_covered
    # The edge ends at the first layer of pixels that is about as distinct from the background as the next.
    depth = ndimage.distance_transform_cdt(~outside, "chessboard").clip(0, _MAX_EDGE_WIDTH + 2)
    levels = np.pad(_average_by_region(distance, depth, ~outside), (0, _MAX_EDGE_WIDTH + 2))
    interior = depth > next(
        (k for k in range(1, _MAX_EDGE_WIDTH) if levels[k + 1] > 0.9 * levels[k + 2]), _MAX_EDGE_WIDTH
    )
    band = ~interior & ndimage.binary_dilation(~outside, _SQUARE)
    # Thin parts have no interior, and take their most distinct color.
    weights = (interior + 0.004 * ~outside * (distance / (ndimage.maximum_filter(distance, 5) + 1)) ** 6 + 1e-9)[
        ..., None
    ]
    foreground = _blur(weights * colors, 1) / _blur(weights, 1)

    def upsample(values: np.ndarray) -> np.ndarray:
        return values.repeat(factor, axis=1).repeat(factor, axis=0)[: pixels.shape[0], : pixels.shape[1]]

    pixels[..., 3] = upsample(interior.astype("uint8") * 255)
    rows, columns = np.nonzero(upsample(band))
    cells = rows // factor, columns // factor
    observed, front, back = pixels[rows, columns, :3].astype("float32"), foreground[cells], background[cells]
    offset, axis = (observed - back) @ _COLOR_WEIGHTS, (front - back) @ _COLOR_WEIGHTS
    # Where the two colors are within the noise of each other, the mask decides.
    prior = tolerance**2 / 4
    alpha = ((offset * axis).sum(axis=1) + prior * ~outside[cells]) / ((axis**2).sum(axis=1) + prior)
    deviation = np.linalg.norm(offset - alpha[:, None] * axis, axis=1)  # a third color is part of the object
    alpha = np.hypot(alpha.clip(0), (deviation - 2 * tolerance).clip(0) / (np.linalg.norm(axis, axis=1) + tolerance))
    alpha = alpha.clip(0, 1)[:, None]
    unmixed = front + alpha * (observed - alpha * front - (1 - alpha) * back)
    alpha = (alpha - 0.5) * 1.1 + 0.5  # clips the noise at both ends
    pixels[rows, columns] = np.hstack([unmixed, 255 * alpha]).round().clip(0, 255)
