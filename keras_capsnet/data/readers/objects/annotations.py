"""What every annotation format is parsed to, and the geometry that the formats share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from keras_capsnet.support.errors import UserError


@dataclass
class Annotations:
    """The objects of all splits, before any image is opened. An image is identified by its normalized path."""

    description: str
    class_names: list[str] = field(default_factory=list)
    listed: dict[str, str | None] = field(default_factory=dict)  # the annotated images, and their splits if declared
    unlisted: dict[str, str | None] = field(default_factory=dict)  # the other images
    declared_sizes: dict[str, tuple[object, object]] = field(default_factory=dict)  # width and height, by image
    groups: dict[str, str] = field(default_factory=dict)  # by image
    skipped: dict[str, list[str]] = field(default_factory=dict)  # by reason
    # One entry for each of K objects:
    images: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    locations: list[str] = field(default_factory=list)  # such as "Line 3 of objects.csv"
    # From each object's image width and height (K, 2) to x, y, angle, length, width and angle_period (K, 6).
    compute_poses: Callable[[np.ndarray], np.ndarray] = field(init=False)

    def add_image(self, image: str, split: str | None, location: str) -> None:
        if self.listed.setdefault(image, split) != split:
            raise UserError(f"{location} assigns {image} to the {split} split; it is in {self.listed[image]} too.")

    def add_object(self, image: str, label: str, location: str) -> None:
        self.images.append(image)
        self.labels.append(label)
        self.locations.append(location)


def convert_boxes(centers: np.ndarray, sides: np.ndarray, angles: np.ndarray, is_oriented: np.ndarray) -> np.ndarray:
    """Return the poses (K, 6) of boxes with `sides` (K, 2), whose first side points along `angles` (K,) in degrees."""
    angles = (angles + 90 * (sides[:, 1] > sides[:, 0])) % 180
    return np.column_stack([centers, angles, sides.max(axis=1), sides.min(axis=1), 180 * is_oriented])


def has_radians(angles: np.ndarray) -> bool:
    """Return whether `angles` cover much of a circle in radians, and do not exceed it."""
    fractions = np.unique(angles[angles % 1 > 0])
    if not len(fractions) or np.abs(angles).max() > 6.29 or not 1.5 < np.ptp(angles) < 6.3:
        return False
    are_right_angles = np.abs(np.sin(2 * fractions)).max() < 0.01
    return bool(are_right_angles or (len(fractions) >= 5 and np.ptp(angles) > 2.5))
