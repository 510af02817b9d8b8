"""Runs the accelerator code paths on a CPU."""

import sys


def simulate_accelerator(monkeypatch):
    """Patch `has_accelerator` to return `True` in every loaded module of the package."""
    for name, module in list(sys.modules.items()):
        if name.startswith("keras_capsnet.") and "has_accelerator" in vars(module):
            monkeypatch.setattr(module, "has_accelerator", lambda: True)
