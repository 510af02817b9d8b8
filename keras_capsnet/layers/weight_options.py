"""Initializer, regularizer and constraint arguments, accepted and serialized as in the built-in Keras layers."""

from typing import Any, ClassVar

import keras

_OPTION_MODULES = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class WeightedLayer(keras.layers.Layer):
    """Base class that accepts `<weight>_initializer`, `<weight>_regularizer` and `<weight>_constraint` arguments."""

    default_initializers: ClassVar[dict[str, Any]] = {"kernel": "glorot_uniform", "bias": "zeros"}

    def __init__(self, **kwargs: Any) -> None:
        defaults = {f"{weight}_initializer": default for weight, default in self.default_initializers.items()}
        options = {
            name: module.get(kwargs.pop(name, defaults.get(name)))
            for name, module in self._get_argument_modules().items()
        }
        activity_regularizer = keras.regularizers.get(kwargs.pop("activity_regularizer", None))
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        for name, value in options.items():
            setattr(self, name, value)

    @classmethod
    def _get_argument_modules(cls) -> dict[str, Any]:
        return {
            f"{weight}_{option}": module
            for weight in cls.default_initializers
            for option, module in _OPTION_MODULES.items()
        }

    def get_weight_options(self, weight_name: str) -> dict[str, Any]:
        """Return the `add_weight` keyword arguments for `weight_name`, which is "kernel" or "bias"."""
        return {option: getattr(self, f"{weight_name}_{option}") for option in _OPTION_MODULES}

    def get_weight_arguments(self) -> dict[str, Any]:
        """Return every initializer, regularizer and constraint, keyed by its constructor argument."""
        return {name: getattr(self, name) for name in self._get_argument_modules()}

    def get_config(self) -> dict[str, Any]:
        options = {
            name: keras.saving.serialize_keras_object(value) for name, value in self.get_weight_arguments().items()
        }
        return {**super().get_config(), **options}
