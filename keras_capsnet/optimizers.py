"""Adam and Muon with a one-cycle learning rate schedule: the default optimizers of `CapsNet.compile()`."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_capsnet.ops.backend import ON_TENSORFLOW, Tensor, matmul_transpose_a
from keras_capsnet.support import arguments

if ON_TENSORFLOW:
    import tensorflow as tf

# On PyTorch, Keras replaces Adam, but not its subclasses, with a multi-tensor implementation. Subclass that one.
_Adam: Any = type(keras.optimizers.Adam.__new__(keras.optimizers.Adam))


@keras.saving.register_keras_serializable("keras_capsnet")
class OneCycleAdam(_Adam):
    """Adam with a one-cycle schedule: linear warmup to `learning_rate`, then cosine decay to zero.

    `CapsNet.fit` sets the cycle length to the number of steps of that call. With any other model, pass a
    `callbacks.CyclePlanner` to `fit` or call `plan_cycle`. The schedule is a factor on `learning_rate`, which can be
    read and set as in any optimizer; `current_rate` is their product. The factor is 1 if no cycle is planned.

    Variables whose names contain "bias", "gamma" or "beta" are excluded from weight decay.

    Args:
        learning_rate: Peak learning rate. Defaults to 0.001.
        warmup: Fraction of the cycle used for warmup, from 0 to 0.99. Defaults to 0.15.
        **kwargs: The arguments of `keras.optimizers.Adam`, such as `beta_1` and `weight_decay`.

    Raises:
        UserError: If `warmup` is out of range.

    Examples:
        >>> optimizer = OneCycleAdam(0.1, warmup=0.5)
        >>> optimizer.plan_cycle(10)
        >>> round(float(optimizer.current_rate), 3)
        0.01

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

        Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts" (2017), for cosine decay.
    """

    def __init__(self, learning_rate: float = 0.001, warmup: float = 0.15, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self.warmup = arguments.validate_number("warmup", warmup, max_value=0.99)
        # These are variables so that a new cycle requires no retracing and a checkpoint stores the cycle's progress.
        # "int" is int64 on TensorFlow, which keeps int32 variables on the host, where a compiled GPU step cannot read
        # them.
        self._cycle_start = self.add_variable((), dtype="int", aggregation="only_first_replica", name="cycle_start")
        self._cycle_steps = self.add_variable((), dtype="int", aggregation="only_first_replica", name="cycle_steps")
        self._active_apply_count = 0  # calls of `apply` in progress, one per replica
        self._cached_rate: Tensor = None  # set during `apply`, so weight decay does not recompute it per variable
        if self.weight_decay:
            self.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])

    def build(self, variables: Sequence[Any]) -> None:
        # The Keras .h5 loader passes an empty list, after which a built optimizer would reject every variable.
        if variables:
            super().build(variables)

    def plan_cycle(self, steps: int, completed_steps: int = 0) -> None:
        """Start a cycle, or resume one partway.

        Args:
            steps: Length of the cycle in batches, or 0 to disable the schedule. With gradient accumulation it is
                converted to a number of updates.
            completed_steps: Number of those batches that are already processed. Defaults to 0.
        """
        updates_per_step = 1 / (self.gradient_accumulation_steps or 1)
        iterations = int(ops.convert_to_numpy(self.iterations))
        self._cycle_start.assign(iterations - int(completed_steps * updates_per_step))
        self._cycle_steps.assign(math.ceil(steps * updates_per_step))

    def load_own_variables(self, store: Any) -> None:
        """Load the state and discard any cycle saved during `fit`, whose rate may have decayed to zero."""
        super().load_own_variables(store)
        self.plan_cycle(0)

    @property
    def current_rate(self) -> Tensor:
        """The learning rate of the next update: `learning_rate` times the schedule's factor."""
        completed_steps = ops.cast(self.iterations, "float32") - ops.cast(self._cycle_start, "float32")
        steps = ops.cast(self._cycle_steps, "float32")
        progress = ops.minimum((completed_steps + 0.5) / ops.maximum(steps, 1), 1)
        warmup_factor = progress / max(self.warmup, 1e-9)
        decay_factor = (1 + ops.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2
        factor = ops.where(warmup_factor < 1, warmup_factor, decay_factor)
        return super().learning_rate * ops.where(steps > 0, factor, 1.0)

    @property
    def learning_rate(self) -> Tensor:
        """The peak learning rate. During `apply` it is `current_rate`."""
        if not self._active_apply_count:
            return super().learning_rate
        return self.current_rate if self._cached_rate is None else self._cached_rate

    @learning_rate.setter
    def learning_rate(self, learning_rate: Any) -> None:
        keras.optimizers.Adam.learning_rate.fset(self, learning_rate)

    def apply(self, grads: Sequence[Tensor], trainable_variables: Sequence[Any] | None = None) -> Any:
        """Apply `grads`. The update and weight decay read `learning_rate`, which is scheduled only in this call."""
        self._active_apply_count += 1
        # Replicas cannot share a cached tensor.
        self._cached_rate = None if _is_distributed() else self.current_rate
        try:
            return super().apply(grads, trainable_variables)
        finally:
            self._active_apply_count -= 1
            self._cached_rate = None

    def get_moments(self, variable: Any) -> tuple[Any, Any]:
        """Return Adam's first and second moment estimates for `variable`, which Keras keeps in private attributes."""
        index = self._get_variable_index(variable)
        return self._momentums[index], self._velocities[index]

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if not ON_TENSORFLOW or self.amsgrad or _is_distributed() or not isinstance(gradient, tf.Tensor):
            return super().update_step(gradient, variable, learning_rate)
        # One fused kernel computes the update for which Keras makes about a dozen passes over the weights.
        (momentum, velocity), step = self.get_moments(variable), tf.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=momentum.handle,
            v=velocity.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=gradient,
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "warmup": self.warmup}


@keras.saving.register_keras_serializable("keras_capsnet")
class OneCycleMuon(OneCycleAdam):
    """`OneCycleAdam` that updates the convolution kernels of this package's layers with Muon.

    A Muon update is the Nesterov momentum, approximately orthogonalized by three Newton-Schulz iterations, so that its
    dominant singular values have a similar magnitude. It applies to the kernels of `FeatureMaps`, `PrimaryCapsules`,
    `TurningFeatureMaps` and `TurningPrimaryCapsules`; all other variables use Adam. In contrast,
    `keras.optimizers.Muon` uses Adam for convolution kernels.

    Args:
        learning_rate: Peak learning rate. Defaults to 0.001.
        kernel_rate: Non-negative factor on the learning rate for the Muon updates. Defaults to 1.4.
        **kwargs: `warmup` and the other arguments of `OneCycleAdam`. `beta_1` is also Muon's momentum coefficient.

    Raises:
        UserError: If `kernel_rate` or `warmup` is out of range.

    Examples:
        >>> OneCycleMuon(0.002, warmup=0.1).get_config()["kernel_rate"]
        1.4

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).
    """

    def __init__(self, learning_rate: float = 0.001, kernel_rate: float = 1.4, **kwargs: Any) -> None:
        super().__init__(learning_rate, **kwargs)
        self.kernel_rate = arguments.validate_number("kernel_rate", kernel_rate)

    def build(self, variables: Sequence[Any]) -> None:
        if not self.built:
            super().build(variables)
            self._kernel_momentum_ids = {
                id(self.get_moments(variable)[0])
                for variable in variables
                if getattr(variable, "is_conv_kernel", False)
            }

    def _is_conv_kernel(self, variable: Any) -> bool:
        return id(self.get_moments(variable)[0]) in self._kernel_momentum_ids

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if not self._is_conv_kernel(variable):
            return super().update_step(gradient, variable, learning_rate)
        momentum_buffer, _ = self.get_moments(variable)
        momentum = self.beta_1 * momentum_buffer + gradient
        self.assign(momentum_buffer, momentum)
        matrix_shape = (math.prod(variable.shape[:-1]), variable.shape[-1])
        update = _orthogonalize_newton_schulz(ops.reshape(gradient + self.beta_1 * momentum, matrix_shape))
        rate = ops.cast(learning_rate, update.dtype) * self.kernel_rate
        self.assign_sub(variable, ops.reshape(update, variable.shape) * rate)

    def _parallel_update_step(self, gradients: list[Tensor], variables: list[Any], learning_rate: Tensor) -> None:
        """Override the multi-tensor update that Adam calls instead of `update_step` on PyTorch."""
        adam_updates = []
        for gradient, variable in zip(gradients, variables, strict=True):
            if self._is_conv_kernel(variable):
                self.update_step(gradient, variable, learning_rate)
            else:
                adam_updates.append((gradient, variable))
        if adam_updates:
            super()._parallel_update_step(*zip(*adam_updates, strict=True), learning_rate)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kernel_rate": self.kernel_rate}


def _is_distributed() -> bool:
    return ON_TENSORFLOW and tf.distribute.has_strategy()


def _orthogonalize_newton_schulz(matrix: Tensor) -> Tensor:
    """Approximately equalize the dominant singular values of `matrix`, scaled so that its entries are of order 1."""
    rows, columns = matrix.shape
    if rows < columns:
        return ops.swapaxes(_orthogonalize_newton_schulz(ops.swapaxes(matrix, 0, 1)), 0, 1)
    matrix = matrix * ops.rsqrt(ops.sum(ops.square(matrix)) + 1e-24)
    for _ in range(3):  # this quintic polynomial moves each singular value in (0, 1] toward 1
        gram = matmul_transpose_a(matrix, matrix)
        matrix = 3.4445 * matrix + matrix @ (2.0315 * (gram @ gram) - 4.775 * gram)
    return matrix * math.sqrt(rows)


OPTIMIZERS = {"adam": OneCycleAdam, "muon": OneCycleMuon}
