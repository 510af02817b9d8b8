"""Stateless tensor operations, including the optimized implementations that the layers use."""

from keras_capsnet.ops.convolution import convolve
from keras_capsnet.ops.spatial_votes import SpatialVotes
from keras_capsnet.ops.vectors import length, squash
from keras_capsnet.ops.votes import SharedVotes, SingleExampleVotes, Votes, softmax_over_parents

__all__ = [
    "SharedVotes",
    "SingleExampleVotes",
    "SpatialVotes",
    "Votes",
    "convolve",
    "length",
    "softmax_over_parents",
    "squash",
]
