"""Explanations of a capsule network's predictions, as NumPy arrays. `keras_capsnet.plots` plots them.

Each function accepts a `CapsNet`, or a functional or Sequential model built from `keras_capsnet.layers`.
"""

from keras_capsnet.explain.anomalies import out_of_place
from keras_capsnet.explain.couplings import Health, Trace, routing_health, routing_trace
from keras_capsnet.explain.misclassifications import Mistakes, mistakes
from keras_capsnet.explain.occlusion import evidence, faithfulness
from keras_capsnet.explain.part_votes import Parts, parts
from keras_capsnet.explain.poses import Response, equivariance, pose_sweep

__all__ = [
    "Health",
    "Mistakes",
    "Parts",
    "Response",
    "Trace",
    "equivariance",
    "evidence",
    "faithfulness",
    "mistakes",
    "out_of_place",
    "parts",
    "pose_sweep",
    "routing_health",
    "routing_trace",
]
