"""Classification: each example has one class, or any number of classes."""

import keras

from keras_capsnet.tasks.classification.capsnet import CapsNet
from keras_capsnet.tasks.classification.classifier import Classifier
from keras_capsnet.tasks.classification.convnet import ConvNet

__all__ = ["CapsNet", "Classifier", "ConvNet"]

# An .h5 file names a model by its class alone, without the package under which that is registered.
for _model_class in (CapsNet, ConvNet):
    keras.saving.get_custom_objects().setdefault(_model_class.__name__, _model_class)
