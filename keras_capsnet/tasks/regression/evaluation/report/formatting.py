"""The formatting of numbers in the units of a target, which may have any magnitude and offset."""

import math


def format_metric(value: float | None) -> str:
    """Return four significant digits, without an exponent below ten million.

    >>> format_metric(123456.7), format_metric(0.123456), format_metric(None)
    ('123,500', '0.1235', 'none')
    """
    return "none" if value is None else f"{float(f'{value:.4g}'):,.7g}"


def format_r2(value: float | None) -> str:
    """Return at most four decimals, so that a value near 0 has no exponent."""
    return format_metric(value and round(value, 4) + 0)


def format_value(value: float, mae: float) -> str:
    """Round `value` to the third significant digit of the positive `mae`, or to an integer if that is finer.

    >>> format_value(2020.4567, 0.25), format_value(123456.7, 20000)
    ('2,020.457', '123,457')
    """
    decimal_count = max(2 - math.floor(math.log10(mae)), 0)
    return f"{round(float(value), decimal_count) + 0:,.8g}"
