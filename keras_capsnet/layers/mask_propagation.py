"""Propagation of sequence masks through recurrent layers."""

import keras

from keras_capsnet.support import keras_graph

_SEQUENCE_LAYER_TYPES = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)


def enable_upstream_masking(tensor: keras.KerasTensor) -> None:
    """Set `supports_masking` on the recurrent layers upstream of `tensor`.

    In Keras 3.16.0 they compute a mask but declare that they do not support masking, so padded timesteps would vote.
    """
    for upstream_layer in keras_graph.iterate_upstream_layers(tensor):
        for layer in keras_graph.list_nested_layers(upstream_layer):
            if isinstance(layer, _SEQUENCE_LAYER_TYPES):
                layer.supports_masking = True
