"""Detection: each frame has any number of objects, each with a class and a pose."""

import keras

from keras_capsnet.tasks.detection.models import CapsDetector, ConvDetector

__all__ = ["CapsDetector", "ConvDetector"]

# An .h5 file names a model by its class alone, without the package under which that is registered.
for _model_class in (CapsDetector, ConvDetector):
    keras.saving.get_custom_objects().setdefault(_model_class.__name__, _model_class)
