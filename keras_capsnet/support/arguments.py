"""Argument validation. Each validator returns the value, or raises a `UserError` that names the parameter."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

from keras_capsnet.support.errors import UserError


def validate_integer(name: str, value: Any, min_value: int = 1) -> int:
    """Return `value` as an `int` of at least `min_value`. Booleans are rejected."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < min_value:
        raise UserError(f"{name} must be an integer of at least {min_value}; received {value!r}.")
    return int(value)


def validate_multiple(name: str, value: Any, divisor: int) -> int:
    """Return `value` as a positive `int` that is divisible by `divisor`."""
    if validate_integer(name, value) % divisor:
        raise UserError(f"{name} must be a multiple of {divisor}; received {value!r}.")
    return int(value)


def validate_number(name: str, value: Any, min_value: float = 0, max_value: float = math.inf) -> float:
    """Return `value` as a `float` in `[min_value, max_value]`. Booleans and NaN are rejected."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not min_value <= float(value) <= max_value:
        bounds = f"of at least {min_value}" if max_value == math.inf else f"from {min_value} to {max_value}"
        raise UserError(f"{name} must be a number {bounds}; received {value!r}.")
    return float(value)


def validate_integers(name: str, values: Any) -> tuple[int, ...]:
    """Return `values` as a non-empty tuple of positive integers."""
    if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
        raise UserError(f"{name} must be a non-empty sequence of integers; received {values!r}.")
    return tuple(validate_integer(f"Each entry of {name}={values!r}", value) for value in values)


def validate_boolean(name: str, value: Any) -> bool:
    """Return `value`, which must be a `bool`."""
    if not isinstance(value, bool):
        raise UserError(f"{name} must be true or false; received {value!r}.")
    return value


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, which must be a string in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{name} must be one of {', '.join(map(repr, choices))}; received {value!r}.")
    return value


def format_list(items: Sequence[Any], max_items: int = 8) -> str:
    """Join the first `max_items` items with commas for a message, and append the number of omitted items."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, items[:max_items])) + suffix
