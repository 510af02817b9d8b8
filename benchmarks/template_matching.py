"""The usual way to find rigid parts: OpenCV's normalized correlation over angles and sizes, on an image pyramid."""

import functools
import itertools

import cv2
import numpy as np

# For each level: its downsampling, and its steps of the angle in degrees and of the scale's logarithm.
LEVELS = ((4, 10, 0.16), (2, 5, 0.08), (1, 2.5, 0.04))
CANDIDATES_PER_CLASS, SEARCH_RADIUS = 8, 2


class TemplateMatcher:
    """Searches all poses at the coarsest level, and then the neighbors of each candidate at the finer ones."""

    def __init__(self, templates, scale_range):
        self.templates, self.log_range = [np.asarray(image, "float32") for image in templates], np.log(scale_range)
        self.warp_template = functools.cache(self.warp_template)

    def warp_template(self, class_id, factor, angle, log_scale):
        """Return the colors and the mask of a template, cropped to the mask, and the position of its center."""
        template, scale = self.templates[class_id], np.exp(log_scale)
        side = factor * int(np.hypot(*template.shape[:2]) * scale / factor + 1)
        center = (np.array(template.shape[1::-1]) - 1) / 2
        matrix = cv2.getRotationMatrix2D(center, angle, scale)
        matrix[:, 2] += (side - 1) / 2 - center
        premultiplied = np.dstack([template[..., :3] * template[..., 3:] / 255, template[..., 3]])
        warped = cv2.resize(
            cv2.warpAffine(premultiplied, matrix, (side, side)), (side // factor,) * 2, interpolation=cv2.INTER_AREA
        )
        mask = (warped[..., 3] > 0.6 * warped[..., 3].max()).astype("uint8")
        left, top, width, height = cv2.boundingRect(mask)
        window = np.s_[top : top + height, left : left + width]
        colors = (255 * warped[..., :3] / np.maximum(warped[..., 3:], 1)).clip(0, 255).astype("uint8")
        return colors[window].copy(), mask[window].copy(), np.array([side / factor / 2 - left, side / factor / 2 - top])

    def correlate(self, image, *pose):
        colors, mask, center = self.warp_template(*pose)
        scores = cv2.matchTemplate(image, colors, cv2.TM_CCOEFF_NORMED, mask=mask)
        return np.where(np.abs(scores) <= 1, scores, 0), center

    def find_candidates(self, image, class_id):
        factor, angle_step, scale_step = LEVELS[0]
        log_scales = np.arange(self.log_range[0] + scale_step / 4, self.log_range[1], scale_step)
        poses = list(itertools.product(range(0, 360, angle_step), log_scales))
        best_scores, best_poses = np.zeros(image.shape[:2], "float32"), np.zeros(image.shape[:2], int)
        for index, pose in enumerate(poses):
            scores, center = self.correlate(image, class_id, factor, *pose)
            window = tuple(
                slice(start, start + size)
                for start, size in zip(center[::-1].astype(int).clip(0), scores.shape, strict=True)
            )
            scores = scores[tuple(map(slice, best_scores[window].shape))]
            best_poses[window][scores > best_scores[window]] = index
            best_scores[window] = np.maximum(best_scores[window], scores)
        rows, columns = np.nonzero(best_scores == cv2.dilate(best_scores, np.ones((7, 7))))
        for index in np.argsort(-best_scores[rows, columns])[:CANDIDATES_PER_CLASS]:
            yield (
                factor * (np.array([columns[index], rows[index]]) + 0.5),
                *poses[best_poses[rows[index], columns[index]]],
            )

    def refine_candidate(self, pyramid, class_id, position, angle, log_scale):
        for image, (factor, angle_step, scale_step) in zip(pyramid[1:], LEVELS[1:], strict=True):
            results = [(-1, position, angle, log_scale)]
            for pose in itertools.product(
                angle + angle_step * np.arange(-1, 2), log_scale + scale_step * np.arange(-1, 2)
            ):
                colors, _, center = self.warp_template(class_id, factor, *pose)
                corner = np.round(position / factor - center).astype(int) - SEARCH_RADIUS
                size = np.array(colors.shape[1::-1]) + 2 * SEARCH_RADIUS
                region = cv2.getRectSubPix(image, size.tolist(), (corner + (size - 1) / 2).tolist())
                _, score, _, location = cv2.minMaxLoc(self.correlate(region, class_id, factor, *pose)[0])
                results.append((score, factor * (corner + location + center), *pose))
            score, position, angle, log_scale = max(results, key=lambda result: result[0])
        return class_id, *position, angle, self.templates[class_id].shape[1] * np.exp(log_scale), score, 1

    def detect(self, frame):
        """Return rows of `class_id, x, y, angle, length, score, completeness`, by descending score."""
        pyramid = [
            cv2.resize(frame, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA) for factor, *_ in LEVELS
        ]
        rows = [
            self.refine_candidate(pyramid, class_id, *candidate)
            for class_id in range(len(self.templates))
            for candidate in self.find_candidates(pyramid[0], class_id)
        ]
        kept = []
        for row in sorted(rows, key=lambda row: -row[5]):
            if all(np.hypot(row[1] - other[1], row[2] - other[2]) > 0.4 * other[4] for other in kept):
                kept.append(row)
        return np.array(kept, "float32")
