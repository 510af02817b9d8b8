"""`ConvNet`: the CNN twin of `CapsNet`, to measure what capsules add."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_capsnet.backbones import Backbone, heads, pretrained
from keras_capsnet.preprocessing import Preprocessor
from keras_capsnet.preprocessing.preprocessor import InputShape
from keras_capsnet.schema import Target
from keras_capsnet.tasks.classification.classifier import Classifier
from keras_capsnet.tasks.classification.target import create_target


@keras.saving.register_keras_serializable("keras_capsnet")
class ConvNet(Classifier):
    """A CNN with a preset's stem and optimizer, one more convolution, a dense layer and the cross-entropy loss.

    `predict` returns probabilities of shape (N, num_classes). With `preset="pose"` it has one ordinary filter for each
    filter and orientation of the equivariant stem, so the same cost, and is trained on images at every rotation.

    Args:
        input_shape: The shape of one example, an `InputSchema`, or a dict of these, as in `CapsNet`.
        num_classes: The number of classes, or a target.
        preset: The preset whose stem to use.
        multi_label: Whether an example can have any number of classes.
        backbone: A pretrained network in place of the stem, as in `CapsNet`.
        class_names: One name for each class.
        value_range: The (minimum, maximum) of the inputs.
        pixel_range: The values to which (black, white) in an image file map.
        architecture: Overrides of the preset's sizes.
        return_dict: If false, a call returns the scores alone, and not `{"scores": ...}`.
        dtype: The dtype policy.
        **kwargs: `name` and `trainable`, as in Keras.

    Raises:
        UserError: If an argument is invalid, or the preset does not support the input.

    Examples:
        >>> ConvNet((28, 28, 1), 10).output["scores"].shape
        (None, 10)
    """

    def __init__(
        self,
        input_shape: InputShape,
        num_classes: int | Target,
        *,
        preset: str = "compact",
        multi_label: bool = False,
        backbone: pretrained.Identifier | None = None,
        class_names: Sequence[Any] | None = None,
        value_range: Any = None,
        pixel_range: Any = None,
        architecture: dict[str, Any] | None = None,
        return_dict: bool = True,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        preprocessor = Preprocessor.from_arguments(input_shape, dtype, value_range=value_range, pixel_range=pixel_range)
        target = create_target(num_classes, class_names, multi_label)
        extractor = Backbone(preprocessor, self.get_preset(preset), target.size, architecture, backbone, None)
        features = heads.flatten_features(extractor)
        logits = keras.layers.Dense(target.size, dtype=preprocessor.dtype_policy, name="logits")(features)
        scores = keras.layers.Activation(target.activation, dtype="float32", name="scores")(logits)
        super().__init__(extractor, {"scores": scores}, target, preset, return_dict, **kwargs)

    def create_default_loss(self) -> keras.losses.Loss:
        if self.multi_label:
            return keras.losses.BinaryCrossentropy()
        return keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
