"""Metrics, the baseline, plots and the report of regression. They may import data, plots and scikit-learn."""
