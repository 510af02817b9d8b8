"""A self-contained HTML report on a model, which requires no server and no network."""

from keras_capsnet.report.page import write_report

__all__ = ["write_report"]
