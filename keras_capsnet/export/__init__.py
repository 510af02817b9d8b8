"""Export to SavedModel (TF Serving), LiteRT and ONNX. An export is verified against Keras before it is published."""

from keras_capsnet.export.converters import export_litert, export_onnx
from keras_capsnet.export.saved_model import export_saved_model

__all__ = ["export_litert", "export_onnx", "export_saved_model"]
