"""Conventional capsule layers that materialize every vote, in `keras.ops` so that they run on any backend."""

import itertools
import math

import keras
from keras import ops


def squash(vectors):
    squared_norm = ops.sum(vectors * vectors, axis=-1, keepdims=True)
    return vectors * (squared_norm / (1 + squared_norm) * ops.rsqrt(squared_norm + 1e-9))


def route_dynamic(votes, children, iterations):
    """Route `votes` (batch, parent, child, capsule_dim) to parents (batch, parent, capsule_dim)."""
    logits = ops.zeros(ops.shape(votes)[:3])
    for iteration in range(iterations):
        parents = squash(ops.softmax(logits, axis=1)[:, :, None] @ votes)
        if iteration < iterations - 1:
            logits += ops.einsum("bpik,bpk->bpi", votes, parents[:, :, 0])
    return parents[:, :, 0]


def route_attention(votes, children, iterations):
    """Attention routing in linear time. Summing over all pairs of children would take a hundred times longer."""
    logits = ops.einsum("bpik,bpk->bpi", votes, ops.sum(votes, axis=2)) / math.sqrt(votes.shape[-1])
    return squash(ops.softmax(logits, axis=1)[:, :, None] @ votes)[:, :, 0]


def route_em(votes, children, iterations):
    child_activations = ops.norm(children, axis=-1)[:, None]
    couplings = ops.ones(ops.shape(votes)[:3]) / votes.shape[1]
    for iteration in range(1, iterations + 1):
        mass = ops.sum(couplings * child_activations, axis=2, keepdims=True) + 1e-6
        weights = (couplings * child_activations / mass)[:, :, None]
        mean = weights @ votes
        squared_residuals = ops.square(votes - mean)
        variance = weights @ squared_residuals + 0.01
        cost = (
            ops.sum(ops.log(variance / (variance + mean * mean)), axis=-1) / 2 * mass / ops.mean(mass, 1, keepdims=True)
        )
        activation = ops.sigmoid(iteration / iterations * (-2 - cost))
        if iteration < iterations:
            log_density = (
                -ops.sum(squared_residuals * (0.5 / variance), axis=-1) - ops.sum(ops.log(variance), axis=-1) / 2
            )
            couplings = ops.softmax(log_density + ops.log(activation), axis=1)
    return activation * ops.normalize(mean[:, :, 0])


ROUTING_FUNCTIONS = {"dynamic": route_dynamic, "attention": route_attention, "em": route_em}


class PlainRoutedCapsules(keras.layers.Layer):
    def __init__(self, num_capsules, capsule_dim, iterations=3, routing="dynamic"):
        super().__init__()
        self.num_capsules, self.capsule_dim, self.iterations = num_capsules, capsule_dim, iterations
        self.route = ROUTING_FUNCTIONS[routing]

    def build(self, input_shape):
        self.kernel = self.add_weight(
            (*input_shape[1:], self.num_capsules * self.capsule_dim), keras.initializers.RandomNormal(stddev=0.02)
        )

    def call(self, children):
        votes = ops.einsum("bid,idk->bik", children, self.kernel)
        votes = ops.transpose(
            ops.reshape(votes, (-1, children.shape[1], self.num_capsules, self.capsule_dim)), (0, 2, 1, 3)
        )
        return self.route(votes, children, self.iterations)


class PlainConvCapsules(PlainRoutedCapsules):
    """Routing in 3×3 windows with "same" padding, over (batch, rows, columns, num_types, child_dim)."""

    def build(self, input_shape):
        super().build((None, 9 * input_shape[3], input_shape[4]))

    def call(self, children):
        _, rows, columns, num_types, capsule_dim = children.shape
        padded = ops.pad(children, [(0, 0), (1, 1), (1, 1), (0, 0), (0, 0)])
        windows = [padded[:, y : y + rows, x : x + columns] for y, x in itertools.product(range(3), repeat=2)]
        parents = super().call(ops.reshape(ops.concatenate(windows, axis=3), (-1, 9 * num_types, capsule_dim)))
        return ops.reshape(parents, (-1, rows, columns, self.num_capsules, self.capsule_dim))


def build_primary_capsules():
    layers = keras.layers
    return keras.Sequential([layers.Conv2D(256, 9, strides=2), layers.Reshape((-1, 8)), layers.Lambda(squash)])


def build_models(input_shape, num_classes, iterations):
    """Return the equivalent of `baseline.build_models` for backends other than TensorFlow."""
    images, one_hot = keras.Input(input_shape), keras.Input((num_classes,))
    capsules = PlainRoutedCapsules(num_classes, 16, iterations)(
        build_primary_capsules()(keras.layers.Conv2D(256, 9, activation="relu")(images))
    )
    lengths, pixel_count = ops.sqrt(ops.sum(capsules * capsules, axis=-1) + 1e-9), math.prod(input_shape)
    dense_layers = [keras.layers.Dense(*layer) for layer in ((512, "relu"), (1024, "relu"), (pixel_count, "sigmoid"))]
    decoder = keras.Sequential([keras.layers.Flatten(), *dense_layers, keras.layers.Reshape(input_shape)])
    trainer = keras.Model([images, one_hot], [lengths, decoder(capsules * ops.expand_dims(one_hot, -1))])

    def margin_loss(y, lengths):
        return ops.sum(y * ops.relu(0.9 - lengths) ** 2 + 0.5 * (1 - y) * ops.relu(lengths - 0.1) ** 2, axis=-1)

    trainer.compile("adam", [margin_loss, "mse"], loss_weights=[1, 0.0005 * pixel_count])
    return trainer, keras.Model(images, lengths)
