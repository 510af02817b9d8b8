"""The base class of the layers that route."""

import math
from typing import Any, ClassVar

import keras
from keras import ops

from keras_capsnet import routing as algorithms
from keras_capsnet.layers.weight_options import WeightedLayer
from keras_capsnet.ops.backend import Tensor, get_accumulation_dtype
from keras_capsnet.routing import Routing
from keras_capsnet.routing.router import Router
from keras_capsnet.support import arguments, memory
from keras_capsnet.support.errors import UserError


class RoutingLayer(WeightedLayer):
    """Holds the transforms from children to parents and routes the votes. See `RoutedCapsules` for the arguments."""

    default_initializers: ClassVar[dict[str, Any]] = {"kernel": None, "bias": "zeros"}

    def __init__(
        self,
        num_parents: int,
        capsule_dim: int,
        routing_iterations: int,
        routing: str | Routing,
        use_bias: bool = False,
        initial_gain: float = 1.0,
        vote_scale: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._num_parents = num_parents
        self.capsule_dim = arguments.validate_integer("capsule_dim", capsule_dim)
        self._routing_iterations = arguments.validate_integer("routing_iterations", routing_iterations)
        self.routing = algorithms.get(routing)
        self.use_bias = use_bias
        self.initial_gain = arguments.validate_number("initial_gain", initial_gain)
        self.vote_scale = arguments.validate_number("vote_scale", vote_scale, min_value=1e-6)

    @property
    def routing_iterations(self) -> int:
        """The number of routing iterations. Read-only, because a traced model would silently ignore a change."""
        return self._routing_iterations

    def _add_weights(self, child_dim: int, num_children: int, shared: bool = False) -> None:
        if isinstance(self.routing, algorithms.PlaceRouting):
            raise UserError(
                f'routing="peak" and routing="place" require votes for a position, which {type(self).__name__} does '
                'not compute. Use TurningCapsules or preset="pose", or another routing.'
            )
        shape = (self._num_parents, self.capsule_dim, child_dim, *([] if shared else [num_children]))
        memory.require_capacity(
            4 * 4 * math.prod(shape),  # the weights, their gradient and Adam's two moments, in float32
            f"Training transforms from {num_children} children to {self._num_parents} parents",
            'Use fewer children (smaller inputs, larger strides or preset="compact"), or shared_weights=True.',
        )
        options = self.get_weight_options("kernel")
        stddev = self.initial_gain * self._num_parents / math.sqrt(num_children * self.capsule_dim) / self.vote_scale
        options["initializer"] = options["initializer"] or keras.initializers.RandomNormal(stddev=stddev)
        self.kernel = self.add_weight(name="kernel", shape=shape, autocast=False, **options)
        bias_options = {"name": "bias", "shape": shape[:2], "autocast": False, **self.get_weight_options("bias")}
        self.bias = self.add_weight(**bias_options) if self.use_bias else None
        self._add_routing_weights(1 if shared else num_children)
        self._children_per_parent = num_children
        shapes = tuple(tuple(weight.shape) for weight in self._get_router_weights())
        self._router = Router(self.routing, self.routing_iterations, bool(self.use_bias), shapes, self._routing_dtype)

    def _add_routing_weights(self, num_children: int) -> None:
        self.routing_weights = [
            self.add_weight(name=name, shape=shape, initializer="zeros", autocast=False)
            for name, shape in self.routing.weight_shapes(self._num_parents, num_children).items()
        ]

    @property
    def _routing_dtype(self) -> str:
        return get_accumulation_dtype(self.variable_dtype)

    def _get_router_weights(self) -> list[Any]:
        return [self.kernel, *([self.bias] if self.use_bias else []), *self.routing_weights]

    def _get_operands(self) -> list[Tensor]:
        return [ops.cast(weight, self._routing_dtype) for weight in self._get_router_weights()]

    def _scale_children(self, children: Tensor) -> Tensor:
        children = ops.cast(children, self._routing_dtype)
        return children if self.vote_scale == 1 else children * self.vote_scale

    def estimate_training_bytes(self, batch_size: int) -> int:
        """Return the approximate number of bytes that routing retains for the backward pass of one batch."""
        values_per_child = 2 * (self.routing_iterations - 1) * self._num_parents * (self.kernel.shape[2] + 2)
        return 4 * values_per_child * self._children_per_parent * math.prod(self.output.shape[1:-2]) * batch_size

    def get_config(self) -> dict[str, Any]:
        names = ("capsule_dim", "routing_iterations", "use_bias", "initial_gain", "vote_scale")
        config = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **config, "routing": algorithms.serialize(self.routing)}
