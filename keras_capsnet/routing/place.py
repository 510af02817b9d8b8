"""Routing by spatial agreement: children activate a parent only if they predict the same center for it."""

from collections.abc import Iterator

from keras import ops

from keras_capsnet.ops import SpatialVotes, Votes, softmax_over_parents
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.routing.base import Routed, Routing

# The tolerance is multiplied by this factor for each remaining iteration, because early center estimates are uncertain.
_ANNEALING_FACTOR = 1.5
_TOLERANCE_PENALTY_WEIGHT = 0.03
_PEAK_WINDOW_FACTOR = 2.25  # the standard deviation of the Gaussian around a peak, relative to the tolerance


class PlaceRouting(Routing):
    """Dynamic routing with spatial agreement (`routing="place"`), for `TurningCapsules` only.

    Each child predicts the center of each parent. Its coupling is multiplied by a Gaussian of the distance between
    that prediction and the weighted mean of all predictions. Each parent learns the Gaussian's standard deviation (the
    tolerance) through the weight `slack`: an object such as a face has a well-defined center, but a texture has none.

    The first center estimate is the mean over the whole image, so a second object or a textured background displaces
    it. `PeakRouting` has no such limit.
    """

    def weight_shapes(self, num_parents: int, num_children: int) -> dict[str, tuple[int, ...]]:
        return {"slack": (num_parents, 1, 1)}

    def compute_penalty(self, *weights: Tensor) -> Tensor:
        """Return a softplus penalty on tolerances above one grid cell. No other loss term penalizes scrambled parts."""
        return _TOLERANCE_PENALTY_WEIGHT * ops.mean(ops.softplus(10 * weights[0])) / 10

    def __call__(self, votes: Votes, iterations: int, *weights: Tensor) -> Iterator[Routed]:
        assert isinstance(votes, SpatialVotes)
        tolerance = 0.75 + 0.25 * ops.exp(8 * weights[0])  # in cells of the children's grid
        # Normalize by the Gaussian's area, so that a larger tolerance makes a parent more stable but not longer.
        area = (1 + tolerance**2) / 2
        assignments, logits = votes.even_couplings(1 / votes.num_parents), 0
        proximity = self._initialize_proximity(votes, tolerance)
        for remaining_iterations in reversed(range(iterations)):
            centers = votes.compute_centers(assignments * proximity)
            proximity = _compute_proximity(votes, centers, tolerance * _ANNEALING_FACTOR**remaining_iterations)
            couplings = assignments * proximity
            parents = votes.squash(votes.weighted_sum(couplings) / area)
            yield Routed(parents, couplings)
            if remaining_iterations:
                logits += proximity * votes.agreement(parents)
                assignments = softmax_over_parents(logits)

    def _initialize_proximity(self, votes: SpatialVotes, tolerance: Tensor) -> Tensor:
        """Return each child's weight in the first center estimate, broadcastable to (parent, child, batch)."""
        return 1


class PeakRouting(PlaceRouting):
    """`PlaceRouting` that starts at the mode of each parent's votes (`routing="peak"`), for `TurningCapsules` only.

    The first center estimate averages only the predictions near the peak of the parent's Hough accumulator, where its
    votes have the longest sum. So each parent converges on its own object, whatever else the image contains. Of several
    instances of one parent, it selects one.

    References:
        Ballard, "Generalizing the Hough Transform to Detect Arbitrary Shapes" (1981).
    """

    def _initialize_proximity(self, votes: SpatialVotes, tolerance: Tensor) -> Tensor:
        return _compute_proximity(votes, votes.find_peaks(), _PEAK_WINDOW_FACTOR * tolerance)


def _compute_proximity(votes: SpatialVotes, centers: Tensor, stddev: Tensor) -> Tensor:
    """Return a Gaussian (parent, child, batch) of the distance from `centers` to each child's prediction of them."""
    return ops.exp(votes.compute_squared_residuals(centers) * (-0.5 / stddev**2))
