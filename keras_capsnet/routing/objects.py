"""Routing by agreement on a pose, which forms any number of parents in one image."""

from keras import ops

from keras_capsnet.ops.backend import Tensor
from keras_capsnet.ops.plane import Complex
from keras_capsnet.ops.pose_votes import Children, Parents, PoseVotes

MIN_TOLERANCE, ERROR_FACTOR = 0.5, 2.0  # a child's tolerance in cells is this, plus this times its expected error
SEED_TOLERANCE = 1.0  # a seed's center is known only to a cell


def route_to_objects(votes: PoseVotes, parents: Parents, parts: Complex, iterations: int) -> tuple[Parents, Tensor]:
    """Alternate between couplings and poses, as expectation-maximization does.

    Args:
        votes: The votes of all children.
        parents: The initial parents.
        parts: Points that cover each parent, in its own frame: (batch, parents, parts).
        iterations: The number of times that the poses are fitted.

    Returns:
        The parents, and the coupling (batch, parents, parts) of the child at each part.
    """
    children = votes.gather_children(parents, parts)
    couplings = compute_couplings(children, parents.center, children.transform, SEED_TOLERANCE)  # by center alone
    for _ in range(iterations):
        parents = Parents(parents.class_id, *fit_pose(children, couplings))
        children = votes.gather_children(parents, parts)
        couplings = compute_couplings(children, parents.center, parents.transform, MIN_TOLERANCE)
    return parents, couplings


def compute_couplings(children: Children, center: Complex, transform: Complex, min_tolerance: float) -> Tensor:
    """Return each child's activation times its agreement: whether it lies where the pose puts its part."""
    residual = center + transform * children.part - children.position
    tolerance = min_tolerance + ERROR_FACTOR * children.part_error
    return children.activation * ops.exp(-0.5 * residual.squared_norm / tolerance**2)


def fit_pose(children: Children, couplings: Tensor) -> tuple[Complex, Complex]:
    """Return the center `c` and the transform `t` of least weighted squares.

    Each child contributes two equations: `c + t * part = position`, and `t = transform`.
    """
    part_weights, transform_weights = (
        (couplings + 1e-9) / error**2 for error in (children.part_error, children.transform_error)
    )
    fractions = part_weights / ops.sum(part_weights, axis=-1, keepdims=True)
    mean_part, mean_position = children.part.sum(fractions), children.position.sum(fractions)
    part, position = children.part - mean_part, children.position - mean_position
    numerator = (position * part.conjugate()).sum(part_weights) + children.transform.sum(transform_weights)
    transform = numerator / ops.sum(part_weights * part.squared_norm + transform_weights, axis=-1, keepdims=True)
    return mean_position - transform * mean_part, transform
