"""Runs a routing algorithm for one layer, on the fastest `Votes` implementation."""

import math
from collections.abc import Callable

from keras import ops

from keras_capsnet.ops import SharedVotes, SingleExampleVotes, Votes
from keras_capsnet.ops.backend import (
    ON_TENSORFLOW,
    Shape,
    Tensor,
    branch_on_batch_size,
    should_optimize_for_cpu,
    wrap_in_tf_function,
)
from keras_capsnet.ops.cpu_votes import TrainingVotes
from keras_capsnet.ops.fused import substitution
from keras_capsnet.ops.fused.votes import substitute_routing
from keras_capsnet.routing.base import Routed, Routing
from keras_capsnet.routing.dynamic import DynamicRouting
from keras_capsnet.routing.em import EMRouting
from keras_capsnet.routing.leaky import LeakyRouting

# These algorithms use only the subset of the `Votes` interface that `FusedVotes` implements.
_FUSABLE_ALGORITHMS = (DynamicRouting, LeakyRouting, EMRouting)


class Router:
    """A routing algorithm bound to one layer's weight shapes.

    It owns no weights. Its methods receive them as `weights`: the transforms, the bias if `use_bias` is true, and then
    the algorithm's own weights.
    """

    def __init__(
        self, routing: Routing, iterations: int, use_bias: bool, weight_shapes: tuple[Shape, ...], dtype: str
    ) -> None:
        self._routing, self._iterations, self._use_bias = routing, iterations, use_bias
        self._weight_shapes, self._dtype = weight_shapes, dtype
        self._has_shared_transforms = len(weight_shapes[0]) == 3
        self.default_votes_class = SharedVotes if self._has_shared_transforms else Votes
        self._graph_functions: dict[type[Votes], Callable[..., Tensor]] = {}

    def run_iterations(self, votes_class: type[Votes], children: Tensor, *weights: Tensor) -> list[Routed]:
        """Return the state after each iteration, for `children` (d, child, batch)."""
        vote_weight_count = 1 + self._use_bias
        votes = votes_class(children, *weights[:vote_weight_count])
        return list(self._routing(votes, self._iterations, *weights[vote_weight_count:]))

    def route_with_votes(self, votes_class: type[Votes], children: Tensor, *weights: Tensor) -> Tensor:
        """Route `children` (d, child, batch) to parents (parent, D, batch), in one `tf.function` per `votes_class`."""
        if votes_class not in self._graph_functions:
            transforms_shape = self._weight_shapes[0]
            children_shape = (transforms_shape[2], None if self._has_shared_transforms else transforms_shape[3], None)
            self._graph_functions[votes_class] = wrap_in_tf_function(
                lambda *tensors: self.run_iterations(votes_class, *tensors)[-1].parents,
                [children_shape, *self._weight_shapes],
                self._dtype,
            )
        return self._graph_functions[votes_class](children, *weights)

    def compute_parents(self, training: bool, children: Tensor, *weights: Tensor) -> Tensor:
        """Route `children` (batch, child, d) to parents (batch, parent, D) with the fastest implementation."""
        cost_per_example = math.prod(self._weight_shapes[0]) * self._iterations
        if (
            type(self._routing) in _FUSABLE_ALGORITHMS
            and not self._has_shared_transforms
            and self._iterations > 1
            and substitution.should_use_kernel(children, cost_per_example, training)
        ):
            shapes = substitution.get_trace_shapes([children, *weights], training)
            min_batch_size = None if training else math.ceil(substitution.MIN_KERNEL_COST / cost_per_example)
            fused_fn = _get_fused_function(
                type(self._routing), self._iterations, self._use_bias, shapes, min_batch_size
            )
            return fused_fn(children, *weights)
        return self._route_unfused(training, children, *weights)

    def _route_unfused(self, training: bool, children: Tensor, *weights: Tensor) -> Tensor:
        batch_size, children = ops.shape(children)[0], ops.transpose(children, (2, 1, 0))

        def route_single_example() -> Tensor:
            parents = self.route_with_votes(SingleExampleVotes, ops.expand_dims(children[:, :, 0], 2), *weights)
            # Without this gather, TensorFlow would infer a static batch size of 1 outside this branch too.
            return ops.take(parents, ops.zeros((batch_size,), "int32"), axis=2)

        if self._has_shared_transforms or not (ON_TENSORFLOW and should_optimize_for_cpu()):
            parents = self.route_with_votes(self.default_votes_class, children, *weights)
        elif training:
            parents = self.route_with_votes(TrainingVotes, children, *weights)
        else:
            is_single = ops.cast(batch_size == 1, "int32") if ops.is_tensor(batch_size) else int(batch_size == 1)
            parents = branch_on_batch_size(
                is_single, 1, route_single_example, lambda: self.route_with_votes(Votes, children, *weights)
            )
        return ops.transpose(parents, (2, 0, 1))


@substitution.cache_while_in_use
def _get_fused_function(
    algorithm_class: type[Routing],
    iterations: int,
    use_bias: bool,
    shapes: tuple[Shape, ...],
    min_batch_size: int | None,
) -> Callable[..., Tensor]:
    """Return a routing function that uses compiled kernels. `min_batch_size` is `None` for training."""
    router = Router(algorithm_class(), iterations, use_bias, shapes[1:], "float32")

    def route_unfused(children: Tensor, *weights: Tensor) -> Tensor:
        if min_batch_size is not None:
            return router._route_unfused(False, children, *weights)
        parents = router.run_iterations(Votes, ops.transpose(children, (2, 1, 0)), *weights)[-1].parents
        return ops.transpose(parents, (2, 0, 1))

    def run_algorithm(votes: Votes, *algorithm_weights: Tensor) -> Tensor:
        return list(algorithm_class()(votes, iterations, *algorithm_weights))[-1].parents

    return substitute_routing(
        route_unfused, run_algorithm, shapes, use_bias, algorithm_class is EMRouting, min_batch_size
    )
