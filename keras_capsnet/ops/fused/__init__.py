"""TensorFlow operations that have compiled CPU kernels, and their substitution for the reference graphs."""
