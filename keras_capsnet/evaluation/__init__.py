"""Evaluating a model on labeled examples, and predicting on files."""
