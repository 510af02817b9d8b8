"""Metrics, plots and the report of detection. They may import data, plots and pandas."""
