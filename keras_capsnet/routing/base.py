"""The interface between a capsule layer and a routing algorithm."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from keras_capsnet.ops import Votes
from keras_capsnet.ops.backend import Tensor


class Routed(NamedTuple):
    """The routing state after one iteration.

    Attributes:
        parents: Parent capsules of shape `(parent, D, batch)`.
        couplings: The coupling coefficients from which `parents` were computed, of shape `(parent, child, batch)`.
    """

    parents: Tensor
    couplings: Tensor


class Routing(abc.ABC):
    """Base class for routing algorithms, which compute parent capsules from the votes of child capsules.

    Subclasses implement `__call__`. An instance holds configuration but no weights, so several layers can share it.
    """

    @abc.abstractmethod
    def __call__(self, votes: Votes, iterations: int, *weights: Tensor) -> Iterator[Routed]:
        """Run the routing procedure.

        Args:
            votes: The children's votes for the parents.
            iterations: The layer's `routing_iterations`.
            *weights: The weights declared by `weight_shapes`, in the same order.

        Yields:
            The state after each iteration. The parents of the last state are the layer's output.
        """

    def weight_shapes(self, num_parents: int, num_children: int) -> dict[str, tuple[int, ...]]:
        """Declare the algorithm's trainable weights, which the layer creates and initializes to zero.

        Args:
            num_parents: The number of parent capsules.
            num_children: The number of child capsules, or 1 if the children share their weights.

        Returns:
            The shape of each weight by name, in the order in which `__call__` receives them. Empty by default.
        """
        return {}

    def compute_penalty(self, *weights: Tensor) -> Tensor:
        """Compute a regularization penalty, which `TurningCapsules` adds to the training loss.

        Args:
            *weights: The weights declared by `weight_shapes`, in the same order.

        Returns:
            A scalar, 0 by default.
        """
        return 0.0

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments, for serialization."""
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Create an instance from the output of `get_config`."""
        return cls(**config)
