"""Readers for object annotations (`objects.csv`, YOLO and COCO) and for template photographs."""

from keras_capsnet.data.readers.objects.frames import has_annotations, read_annotated_frames
from keras_capsnet.data.readers.objects.templates import read_templates

__all__ = ["has_annotations", "read_annotated_frames", "read_templates"]
