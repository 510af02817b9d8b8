"""The callbacks that the `fit` of this package's models adds automatically."""

import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.layers.convolution import Convolution
from keras_capsnet.optimizers import OneCycleAdam
from keras_capsnet.schema import count_examples, list_inputs, map_inputs, take_examples

_MIN_RECALIBRATION_EXAMPLES, _MAX_RECALIBRATION_EXAMPLES = 8, 256
_MAX_RECALIBRATION_VALUES = 2**21
_MIN_LONG_CYCLE_STEPS = 200
_PROBE_EXAMPLE_COUNT = 48
_MIN_PROBE_STEPS = 20  # before this step, a model can have constant scores without having collapsed


class CollapseWarning(UserWarning):
    """Issued by `CollapseMonitor` when the loss is not finite or the scores no longer depend on the input."""


class CyclePlanner(keras.callbacks.Callback):
    """Sets the cycle length of a `OneCycleAdam` or `OneCycleMuon` to the number of steps of the `fit` call.

    `CapsNet.fit` adds it automatically; pass it to the `fit` of any other Keras model. With `initial_epoch`, the cycle
    resumes at that epoch. If the number of steps per epoch is unknown, the callback has no effect.

    Args:
        optimizer: The optimizer of the model.
        steps_per_epoch: Number of batches per epoch, used if Keras cannot infer it from the data. Defaults to None.

    Examples:
        ```python
        optimizer = kc.optimizers.OneCycleAdam(0.003)
        model.compile(optimizer, kc.losses.MarginLoss())
        model.fit(x, y, epochs=2, callbacks=[kc.callbacks.CyclePlanner(optimizer)])
        ```
    """

    def __init__(self, optimizer: OneCycleAdam, steps_per_epoch: int | None = None) -> None:
        super().__init__()
        self._optimizer, self._steps_per_epoch = optimizer, steps_per_epoch

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if steps := self.params["steps"] or self._steps_per_epoch:
            self._optimizer.plan_cycle(steps * self.params["epochs"], completed_steps=steps * epoch)


class BatchNormRecalibrator(keras.callbacks.Callback):
    """Recomputes the batch normalization statistics from training inputs, before validation and after training.

    The moving averages lag about ten steps behind the weights. While the weights change quickly, that lag can reduce
    a trained model to chance accuracy at inference. The callback updates this package's trainable layers that have
    `batch_norm=True`, in a functional model. It skips the update at the end of a learning rate cycle of at least 200
    steps, when the moving averages are already accurate. `CapsNet.fit` adds it automatically.

    Args:
        x: Training inputs of shape `(num_examples, *input_shape)`. A fixed random sample is used: at most 256 examples,
            and for large inputs as few as 8.
        every_epoch: Whether to also update after epochs without validation, for callbacks that save the weights then.
            Defaults to False.

    References:
        Wu and Johnson, "Rethinking 'Batch' in BatchNorm" (2021), where the method is called PreciseBN.
    """

    def __init__(self, x: Any, every_epoch: bool = False) -> None:
        super().__init__()
        example_count = max(
            _MAX_RECALIBRATION_VALUES // sum(values[0].size for values in list_inputs(x)), _MIN_RECALIBRATION_EXAMPLES
        )
        example_count = min(example_count, _MAX_RECALIBRATION_EXAMPLES)
        self._x = take_examples(x, np.random.default_rng(0).permutation(count_examples(x))[:example_count])
        self._every_epoch = every_epoch
        self._is_up_to_date = True

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_up_to_date = False

    def on_test_begin(self, logs: Any = None) -> None:
        self._update_statistics()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._every_epoch or epoch + 1 == self.params["epochs"]:
            self._update_statistics()

    def on_train_end(self, logs: Any = None) -> None:
        self._update_statistics()

    def _update_statistics(self) -> None:
        was_up_to_date, self._is_up_to_date, model = self._is_up_to_date, True, self.model
        layers = [
            layer for layer in model.layers if isinstance(layer, Convolution) and layer.batch_norm and layer.trainable
        ]
        if was_up_to_date or not layers or self._has_finished_long_cycle():
            return
        # With `batches_seen` at zero, a layer replaces its moving averages with the statistics of the next batch.
        with keras.StatelessScope([(layer.batches_seen, ops.zeros(())) for layer in layers]) as scope:
            x = map_inputs(lambda values: values.astype("float32"), self._x)
            keras.Model(model.input, [layer.output for layer in layers])(x, training=True)
        for layer in layers:
            for statistic in (layer.moving_mean, layer.moving_variance):
                statistic.assign(scope.get_current_value(statistic))

    def _has_finished_long_cycle(self) -> bool:
        """Return whether a long cycle has decayed to a negligible learning rate.

        The weights are then stationary, and the moving averages cover more examples than the sample of `x`.
        """
        optimizer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        if not isinstance(optimizer, OneCycleAdam):
            return False
        if self.params["epochs"] * (self.params["steps"] or 0) < _MIN_LONG_CYCLE_STEPS:
            return False
        return bool(ops.convert_to_numpy(optimizer.current_rate < 1e-4 * optimizer.learning_rate))


class CollapseMonitor(keras.callbacks.Callback):
    """Warns if training of one of this package's models diverges or collapses, and names the likely cause.

    If the loss of an epoch is not finite, the callback also stops training. After epochs 1, 2, 4, 8, ... and the last
    one, starting at step 20, it scores a fixed random sample of up to 48 examples. Training has collapsed if their
    labels differ but their predictions do not. `CapsNet.fit` adds it automatically.

    Args:
        x: Training inputs of shape `(num_examples, *input_shape)`.
        y: Their labels, as `fit` takes them.

    Warns:
        CollapseWarning: If the loss is not finite, or the scores do not depend on the input.
    """

    def __init__(self, x: Any, y: np.ndarray) -> None:
        super().__init__()
        indices = np.random.default_rng(0).permutation(len(y))[:_PROBE_EXAMPLE_COUNT]
        self._x, self._y, self._epoch_count, self._has_warned = take_examples(x, indices), y[indices], 0, False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch_count += 1
        if not np.isfinite(logs.get("loss", 0)):
            self.model.stop_training = True
            self._emit_warning(
                f"the loss is {logs['loss']}. The likely cause is an excessive learning rate or NaN in the data."
            )
        elif self._epoch_count.bit_count() == 1 or epoch + 1 == self.params["epochs"]:
            self._check_predictions()

    def _check_predictions(self) -> None:
        if (
            self._has_warned
            or not len(self._y)
            or ops.convert_to_numpy(self.model.optimizer.iterations) < _MIN_PROBE_STEPS
        ):
            return
        if keras.backend.backend() == "jax":  # an eager call would compile each operation separately
            predictions = keras.Model.predict_on_batch(self.model, self._x)
        else:
            predictions = ops.convert_to_numpy(self.model.select_predictions(self.model(self._x)))
        if reason := self.model.diagnose_collapse(predictions, self._y):
            self._emit_warning(reason)

    def _emit_warning(self, reason: str) -> None:
        self._has_warned = True
        warnings.warn(f"Training has collapsed: {reason}", CollapseWarning, stacklevel=2)
