"""Routing kernels, which compute votes in cache and discard them, so the vote tensor is never materialized.

The SIMD lanes run over children, so any batch size is supported. An iteration consists of two operations on a parent's
votes v, each of which is the gradient of the other:

    scores     Σₖ aₖ vₖ, or with `use_squares` Σₖ (aₖ vₖ + bₖ vₖ²) + c: one value per child, from coefficients (a, b, c)
    moments    Σ w vₖ, and with `use_squares` also Σ w vₖ² and Σ w: sums over the children, with weights w

Coefficients and moments have the shape (batch, parent, term), transforms (parent, D, d, child) and children
(batch, child, d). A block is one vector of children, and the number of children must be a multiple of the lane count.
"""

from keras_capsnet.ops.kernels.routing.layout import RoutingConfig
from keras_capsnet.ops.kernels.routing.moments import compute_moment_gradients, compute_moments
from keras_capsnet.ops.kernels.routing.vote_gradients import backpropagate_votes

__all__ = ["RoutingConfig", "backpropagate_votes", "compute_moment_gradients", "compute_moments"]
