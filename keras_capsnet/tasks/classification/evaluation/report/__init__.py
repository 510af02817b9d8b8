"""The sections of the report on a classifier."""

from keras_capsnet.tasks.classification.evaluation.report.page import render_report

__all__ = ["render_report"]
