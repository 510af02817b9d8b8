"""Routing algorithms. Each module implements the `Routing` interface in `base.py`."""

import keras

from keras_capsnet.routing.attention import AttentionRouting
from keras_capsnet.routing.base import Routed, Routing
from keras_capsnet.routing.dynamic import DynamicRouting
from keras_capsnet.routing.em import EMRouting
from keras_capsnet.routing.leaky import LeakyRouting
from keras_capsnet.routing.place import PeakRouting, PlaceRouting
from keras_capsnet.support import arguments

__all__ = [
    "AttentionRouting",
    "DynamicRouting",
    "EMRouting",
    "LeakyRouting",
    "PeakRouting",
    "PlaceRouting",
    "Routed",
    "Routing",
    "get",
    "serialize",
]

# The algorithms that every routing layer supports.
ALGORITHMS: dict[str, type[Routing]] = {
    "dynamic": DynamicRouting,
    "leaky": LeakyRouting,
    "attention": AttentionRouting,
    "em": EMRouting,
}
# "peak" and "place" require `SpatialVotes`, which only `TurningCapsules` provides.
ALL_ALGORITHMS: dict[str, type[Routing]] = {**ALGORITHMS, "peak": PeakRouting, "place": PlaceRouting}


def get(routing: str | dict | Routing) -> Routing:
    """Retrieve a routing algorithm from its identifier, as `keras.optimizers.get` does for optimizers.

    Args:
        routing: A name (`"dynamic"`, `"leaky"`, `"attention"`, `"em"`, `"peak"` or `"place"`), a config from
            `serialize`, or a `Routing` instance, which is returned unchanged.

    Returns:
        A `Routing` instance.

    Raises:
        ValueError: If `routing` is not the name of a built-in algorithm, a config or an instance.
    """
    if isinstance(routing, dict):
        routing = keras.saving.deserialize_keras_object(routing)
    if isinstance(routing, Routing):
        return routing
    return ALL_ALGORITHMS[arguments.validate_choice("routing", routing, ALL_ALGORITHMS)]()


def serialize(routing: Routing) -> str | dict:
    """Serialize a routing algorithm to an identifier that `get` accepts.

    Args:
        routing: A `Routing` instance.

    Returns:
        The name of a built-in algorithm, or the Keras config of a custom one.
    """
    for name, algorithm_class in ALL_ALGORITHMS.items():
        if type(routing) is algorithm_class:
            return name
    return keras.saving.serialize_keras_object(routing)
