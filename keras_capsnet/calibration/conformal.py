"""Split conformal prediction (Lei et al., 2018): error bounds from the errors on held-out examples."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from keras_capsnet.support.errors import UserError


def count_required_examples(coverage: float) -> int:
    """Return the smallest n for which the rank `(n + 1) * coverage` exists."""
    return math.ceil(round(coverage / (1 - coverage), 4))


@dataclass(frozen=True, eq=False)
class ConformalBounds:
    errors: np.ndarray  # (N, k): each column sorted

    @classmethod
    def fit(cls, errors: np.ndarray) -> Self:
        """Fit it on the non-negative `errors` (N, k) of examples that are exchangeable with later ones."""
        return cls(np.sort(errors.astype("float32"), axis=0))

    def compute_bounds(self, coverage: float) -> np.ndarray:
        """Return (k,): the error that a new example stays within with probability `coverage`.

        It is the order statistic of rank `(N + 1) * coverage`, interpolated between neighbors (Beran and Hall, 1993).
        Rounding the rank up would cover 94% in place of 90% after 17 examples.
        """
        if isinstance(coverage, bool) or not isinstance(coverage, float | np.floating) or not 0 < coverage < 1:
            raise UserError(f"coverage must be a fraction between 0 and 1, such as 0.9; received {coverage!r}.")
        count = len(self.errors)
        if count < (required_count := count_required_examples(float(coverage))):
            raise UserError(
                f"coverage={coverage} requires {required_count:,} calibration examples; the model has {count:,}. "
                "Calibrate it on more, or lower coverage."
            )
        ranks = np.arange(count + 1)
        return np.array([np.interp((count + 1) * coverage, ranks, [0, *each]) for each in self.errors.T], "float32")

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"errors": self.errors}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        return cls(arrays["errors"])
