"""The sections of the report on a regressor."""

from keras_capsnet.tasks.regression.evaluation.report.page import render_report

__all__ = ["render_report"]
