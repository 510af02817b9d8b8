"""Metrics, the baseline, plots and the report of classification. They may import data, plots and scikit-learn."""
