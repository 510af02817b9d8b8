"""Dataset loading: format readers, schema inference, splitting, augmentation and batching."""

from keras_capsnet.data.dataset import Data
from keras_capsnet.data.examples import Examples
from keras_capsnet.data.loading import load
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.synthetic import faces
from keras_capsnet.preprocessing.augmentation import Augmentation

__all__ = ["Augmentation", "Data", "Examples", "ReaderOptions", "faces", "load"]
