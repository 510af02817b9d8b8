"""`CapsRegressor`, and its CNN twin."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_capsnet.backbones import heads, pretrained
from keras_capsnet.preprocessing import Preprocessor
from keras_capsnet.preprocessing.preprocessor import InputShape
from keras_capsnet.routing import Routing
from keras_capsnet.schema import Target
from keras_capsnet.tasks.regression.backbone import NUM_PARENTS, RegressionBackbone
from keras_capsnet.tasks.regression.regressor import Regressor
from keras_capsnet.tasks.regression.target import create_target


@keras.saving.register_keras_serializable("keras_capsnet")
class CapsRegressor(Regressor):
    """A capsule network that predicts numbers. `predict` returns (N, num_outputs), in the units of the targets.

    The primary capsules are routed to eight parents, and the outputs are linear in the parents' poses. The first
    training data fixes the scale of the inputs and of the targets. Called on a tensor, the model returns a dict of
    `value` (batch, num_outputs) and `capsules` (batch, 8, capsule_dim).

    Args:
        input_shape: The shape of one example, channels last: `(columns,)` for a table, `(length, channels)` for a
            signal, or an image or a volume. Or an `InputSchema`, such as `data.load(...).reads`. Or a dict of these,
            for several named inputs.
        num_outputs: The number of values to predict. Or a target, such as `data.load(..., task="regression").target`.
        preset: "compact", which sizes itself to the input, "efficient", "deep" or "paper".
        routing_iterations: The number of iterations of the routing procedure.
        routing: "dynamic", "leaky", "attention", "em" or a `Routing`. By default the preset's.
        backbone: A pretrained network in place of the stem, as in `CapsNet`.
        target_names: One name for each output, for reports and serving.
        value_range: The (minimum, maximum) of the inputs. By default the first training data determines it.
        pixel_range: The values to which (black, white) in an image file map. By default `value_range` determines them.
        architecture: Overrides of the preset's sizes: see `presets.Architecture`.
        return_dict: If false, a call returns `value` alone, as `Sequential` and `TimeDistributed` require.
        dtype: The dtype policy, such as "mixed_bfloat16". The outputs are always float32.
        **kwargs: `name` and `trainable`, as in Keras.

    Raises:
        UserError: If an argument is invalid, or the preset does not support the input.

    References:
        Sabour, Frosst and Hinton (2017), "Dynamic Routing Between Capsules".

    Examples:
        >>> CapsRegressor((100, 1), 3).output["value"].shape
        (None, 3)
    """

    def __init__(
        self,
        input_shape: InputShape,
        num_outputs: int | Target = 1,
        *,
        preset: str = "compact",
        routing_iterations: int = 3,
        routing: str | Routing | None = None,
        backbone: pretrained.Identifier | None = None,
        target_names: Sequence[Any] | None = None,
        value_range: Any = None,
        pixel_range: Any = None,
        architecture: dict[str, Any] | None = None,
        return_dict: bool = True,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        preprocessor = Preprocessor.from_arguments(input_shape, dtype, value_range=value_range, pixel_range=pixel_range)
        target, defaults = create_target(num_outputs, target_names), self.get_preset(preset)
        options = {
            "routing": defaults.routing if routing is None else routing,
            "routing_iterations": routing_iterations,
        }
        extractor = RegressionBackbone(preprocessor, defaults, NUM_PARENTS, architecture, backbone, options)
        capsules = heads.add_output_capsules(extractor)["capsules"]
        value = self.add_linear_head(extractor, keras.layers.Flatten(dtype="float32")(capsules), target)
        super().__init__(extractor, {"value": value, "capsules": capsules}, target, preset, return_dict, **kwargs)


@keras.saving.register_keras_serializable("keras_capsnet")
class ConvRegressor(Regressor):
    """The CNN twin of `CapsRegressor`: the same stem and optimizer, one more convolution and a dense layer.

    Args:
        input_shape: The shape of one example, an `InputSchema`, or a dict of these, as in `CapsRegressor`.
        num_outputs: The number of values to predict, or a target.
        preset: The preset whose stem to use.
        backbone: A pretrained network in place of the stem.
        target_names: One name for each output.
        value_range: The (minimum, maximum) of the inputs.
        pixel_range: The values to which (black, white) in an image file map.
        architecture: Overrides of the preset's sizes.
        return_dict: If false, a call returns the predictions alone, and not `{"value": ...}`.
        dtype: The dtype policy.
        **kwargs: `name` and `trainable`, as in Keras.

    Raises:
        UserError: If an argument is invalid, or the preset does not support the input.
    """

    def __init__(
        self,
        input_shape: InputShape,
        num_outputs: int | Target = 1,
        *,
        preset: str = "compact",
        backbone: pretrained.Identifier | None = None,
        target_names: Sequence[Any] | None = None,
        value_range: Any = None,
        pixel_range: Any = None,
        architecture: dict[str, Any] | None = None,
        return_dict: bool = True,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        preprocessor = Preprocessor.from_arguments(input_shape, dtype, value_range=value_range, pixel_range=pixel_range)
        target = create_target(num_outputs, target_names)
        extractor = RegressionBackbone(preprocessor, self.get_preset(preset), NUM_PARENTS, architecture, backbone, None)
        value = self.add_linear_head(extractor, heads.flatten_features(extractor), target)
        super().__init__(extractor, {"value": value}, target, preset, return_dict, **kwargs)
