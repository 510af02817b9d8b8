"""Regression: each example has one or several numbers."""

import keras

from keras_capsnet.tasks.regression.models import CapsRegressor, ConvRegressor

__all__ = ["CapsRegressor", "ConvRegressor"]

# An .h5 file names a model by its class alone, without the package under which that is registered.
for _model_class in (CapsRegressor, ConvRegressor):
    keras.saving.get_custom_objects().setdefault(_model_class.__name__, _model_class)
