"""An implementation of `Votes` whose contractions are compiled kernels.

Agreements and couplings have one value per child, so they are never materialized. They are lazy expressions, which
`weighted_sum` evaluates from the votes to their sum in a single pass. A routing algorithm that only adds agreements,
takes their softmax and weights the votes with the result runs on these votes unchanged.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

from keras_capsnet.ops.backend import ON_TENSORFLOW, Shape, Tensor
from keras_capsnet.ops.fused import substitution
from keras_capsnet.ops.fused.substitution import Function, call_numpy_function
from keras_capsnet.ops.gradients import custom_gradient
from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.routing import (
    RoutingConfig,
    backpropagate_votes,
    compute_moment_gradients,
    compute_moments,
)
from keras_capsnet.ops.votes import Votes, softmax_over_parents

if ON_TENSORFLOW:
    import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class _LazyLogits:
    """`linear` · vote + `quadratic` · vote² + `constant`. Each coefficient is (parent, D or 1, batch), or 0."""

    linear: Tensor = 0
    quadratic: Tensor = 0
    constant: Tensor = 0

    def _combine_coefficients(self, other: Any, operation: Callable[[Tensor, Tensor], Tensor]) -> _LazyLogits:
        other = other if isinstance(other, _LazyLogits) else _LazyLogits(constant=other)
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return _LazyLogits(
            *(left if isinstance(right, int) and not right else operation(left, right) for left, right in pairs)
        )

    def __add__(self, other: Any) -> _LazyLogits:
        return self._combine_coefficients(other, operator.add)

    def __sub__(self, other: Any) -> _LazyLogits:
        return self._combine_coefficients(other, operator.sub)

    __radd__ = __add__


@dataclasses.dataclass(frozen=True, eq=False)
class _LazyCouplings:
    """The softmax of `logits`, or `uniform_value` without logits, times any `activations` (child, batch)."""

    logits: _LazyLogits | None = None
    use_leak: bool = False
    uniform_value: float = 1
    activations: Tensor = None

    def __mul__(self, activations: Tensor) -> Self:
        product = activations if self.activations is None else self.activations * activations
        return dataclasses.replace(self, activations=product)


@softmax_over_parents.register
def _defer_softmax(logits: _LazyLogits, leak: bool = False) -> _LazyCouplings:
    return _LazyCouplings(logits, leak)


class FusedVotes(Votes):
    """The votes of `children` (batch, child, d).

    With `use_squares`, every pass also sums the squared votes and the couplings. With `saved_moments`, the stacked
    `recorded_moments` of a forward run, it replays that run without the forward kernels, for a tape to differentiate.
    """

    def __init__(
        self, children: Tensor, transforms: Tensor, bias: Tensor, use_squares: bool, saved_moments: Tensor = None
    ) -> None:
        super().__init__(tf.transpose(children, (2, 1, 0)), transforms, bias)
        self._padded_operands = [self._pad_children(children, 1), self._pad_children(transforms, 3)]
        self._config = RoutingConfig._make((*self._padded_operands[1].shape, use_squares, False))
        self._saved_moments, self._score_tensors = saved_moments, list[Tensor]()
        self._moment_cache: dict[_LazyCouplings, Tensor] = {}
        self.recorded_moments: list[Tensor] = []

    def _prepare_contractions(self) -> None:
        self.num_children = self.transforms.shape[3]

    def _pad_children(self, tensor: Tensor, child_axis: int) -> Tensor:
        """Zero-pad `child_axis` to a multiple of the lane count."""
        pad_width = -self.num_children % get_lane_count()
        if not pad_width:
            return tensor
        return tf.pad(tensor, [(0, pad_width * (axis == child_axis)) for axis in range(len(tensor.shape))])

    def consistent(self) -> Votes:
        return self

    def even_couplings(self, value: float) -> Tensor:
        return _LazyCouplings(uniform_value=value)

    def agreement(self, parents: Tensor) -> Tensor:
        return _LazyLogits(linear=parents)

    def square_agreement(self, parents: Tensor) -> Tensor:
        return _LazyLogits(quadratic=parents)

    def total(self) -> Tensor:
        return self.weighted_sum(_LazyCouplings())

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        moments = self._get_moments(couplings)
        return moments[:, : self.parent_dim] if self._config.use_squares else moments

    def weighted_squares(self, couplings: Tensor) -> Tensor:
        return self._get_moments(couplings)[:, self.parent_dim : -1]

    def mass(self, couplings: Tensor) -> Tensor:
        return self._get_moments(couplings)[:, -1:]

    def _get_moments(self, couplings: _LazyCouplings) -> Tensor:
        """Return the moments (parent, term, batch) under `couplings`, running one pass on first use."""
        if couplings not in self._moment_cache:
            coefficients = activations = tf.zeros(0)
            if couplings.logits:
                terms = list(vars(couplings.logits).values())
                coefficients = tf.concat(terms, axis=1) if self._config.use_squares else terms[0]
                coefficients = tf.transpose(coefficients, (2, 0, 1))
            if couplings.activations is not None:
                activations = self._pad_children(tf.transpose(couplings.activations), 1)
            moments = self._run_pass(self._config._replace(use_leak=couplings.use_leak), coefficients, activations)
            self.recorded_moments.append(moments)
            moments = moments if couplings.uniform_value == 1 else moments * couplings.uniform_value
            self._moment_cache[couplings] = tf.transpose(moments, (1, 2, 0))
        return self._moment_cache[couplings]

    def _run_pass(self, config: RoutingConfig, coefficients: Tensor, activations: Tensor) -> Tensor:
        shape = (None, self.num_parents, config.term_count)
        if self._saved_moments is None:
            arguments = [*self._padded_operands, coefficients, activations]
            return call_numpy_function(lambda *arrays: [compute_moments(config, *arrays)], arguments, [shape])[0]

        @custom_gradient
        def replay_pass(moments: Tensor, coefficients: Tensor, activations: Tensor) -> tuple[Tensor, Function]:
            def compute_gradients(upstream: Tensor) -> list[Tensor]:
                if coefficients.shape == activations.shape:  # both are empty, so every weight is 1
                    self._score_tensors += [coefficients, upstream]
                    return [None] * 3
                coefficient_gradient, activation_gradient, weights, logit_gradient = call_numpy_function(
                    functools.partial(compute_moment_gradients, config),
                    [*self._padded_operands, coefficients, activations, upstream],
                    [shape, activations.shape, None, None],
                )
                has_logits = coefficients.shape != (0,)
                self._score_tensors += [weights, upstream, *([logit_gradient, coefficients] if has_logits else [])]
                return [None, coefficient_gradient if has_logits else None, activation_gradient]

            return tf.identity(moments), compute_gradients

        moments = tf.ensure_shape(self._saved_moments[len(self.recorded_moments)], shape)
        return replay_pass(moments, coefficients, activations)

    def compute_operand_gradients(self) -> list[Tensor]:
        """Return the gradients of the children and transforms through the votes, once every pass is backpropagated."""
        child_gradient, transform_gradient = call_numpy_function(
            functools.partial(backpropagate_votes, self._config),
            [*self._padded_operands, *self._score_tensors],
            [operand.shape for operand in self._padded_operands],
        )
        if self._config.child_count == self.num_children:
            return [child_gradient, transform_gradient]
        return [child_gradient[:, : self.num_children], transform_gradient[..., : self.num_children]]


def substitute_routing(
    reference: Function,
    route_votes: Function,
    shapes: Sequence[Shape],
    use_bias: bool,
    use_squares: bool,
    min_batch_size: int | None,
) -> Function:
    """Return `reference` with the routing kernels substituted for it.

    Args:
        reference: Maps children (batch, child, d) and a layer's weights to parents (batch, parent, D).
        route_votes: Maps `Votes` and the routing algorithm's own weights to parents (parent, D, batch).
        shapes: The shapes of the arguments of `reference`.
        use_bias: Whether a bias follows the transforms among the layer's weights.
        use_squares: Whether the algorithm needs second-order moments, as EM routing does.
        min_batch_size: The smallest batch for which inference uses the kernels, or None for training.
    """

    def run_routing(
        children: Tensor, transforms: Tensor, *weights: Tensor, saved_moments: Tensor = None
    ) -> tuple[Tensor, FusedVotes]:
        votes = FusedVotes(children, transforms, weights[0] if use_bias else None, use_squares, saved_moments)
        return tf.transpose(route_votes(votes, *weights[use_bias:]), (2, 0, 1)), votes

    def run_forward(*arguments: Tensor) -> list[Tensor]:
        parents, votes = run_routing(*arguments)
        return [parents, tf.stack(votes.recorded_moments)]

    def run_backward(*tensors: Tensor) -> list[Tensor]:
        *arguments, _, saved_moments, upstream = tensors
        moments = tf.cond(tf.size(saved_moments) > 0, lambda: saved_moments, lambda: run_forward(*arguments)[1])
        with tf.GradientTape() as tape:
            tape.watch([arguments, moments])
            parents, votes = run_routing(*arguments, saved_moments=moments)
        # `direct_gradient` is the part of the children's gradient that does not pass through the votes.
        direct_gradient, _, *weight_gradients, _ = tape.gradient(parents, [*arguments, moments], upstream)
        child_gradient, transform_gradient = votes.compute_operand_gradients()
        if direct_gradient is not None:
            child_gradient += direct_gradient
        return [child_gradient, transform_gradient, *weight_gradients]

    if min_batch_size is not None:
        return substitution.substitute_for_inference(
            reference, lambda *arguments: run_routing(*arguments)[0], shapes, min_batch_size
        )
    function = substitution.substitute_for_training(
        lambda *arguments: [reference(*arguments)], run_forward, run_backward, shapes, saved_count=1
    )
    return lambda *arguments: function(*arguments)[0]
