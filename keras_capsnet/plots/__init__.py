"""Matplotlib figures of the results of `keras_capsnet.explain`. Each renders in a notebook, and has `savefig`.

Each function accepts a `CapsNet`, or a functional or Sequential model built from `keras_capsnet.layers`.
"""

from keras_capsnet.plots.attribution import evidence, out_of_place
from keras_capsnet.plots.callback import ShowReconstructions
from keras_capsnet.plots.couplings import routing, routing_health
from keras_capsnet.plots.decoding import mistakes, pose_sweep, reconstructions, separation
from keras_capsnet.plots.poses import equivariance, pose
from keras_capsnet.plots.scores import confusion_matrix, training_curves

__all__ = [
    "ShowReconstructions",
    "confusion_matrix",
    "equivariance",
    "evidence",
    "mistakes",
    "out_of_place",
    "pose",
    "pose_sweep",
    "reconstructions",
    "routing",
    "routing_health",
    "separation",
    "training_curves",
]
