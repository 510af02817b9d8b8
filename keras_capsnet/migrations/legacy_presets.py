"""The presets of formats 1 to 3, whose runs and weights were stored without them. These values must never change."""

import math
from typing import Any

NAMES = ("compact", "efficient", "deep", "paper")
_ADAM_SETTINGS = {"warmup": 0.15, "beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
OPTIMIZER_SETTINGS = {"adam": _ADAM_SETTINGS, "muon": {**_ADAM_SETTINGS, "kernel_rate": 1.4}}


def get_training_defaults(preset: str, version: int, input_size: int) -> dict[str, Any]:
    first_muon_version = {"compact": 2, "efficient": 3, "deep": 3, "paper": math.inf}[preset]
    return {
        "routing": "attention" if preset == "efficient" else "dynamic",
        "reconstruction_weight": 0.0005 * (1 if preset == "paper" else min(784 / input_size, 1)),
        "optimizer": "muon" if version >= first_muon_version else "adam",
        "learning_rate": {"paper": 0.001, "efficient": 0.003}.get(preset, 0.006),
        "weight_decay": 0.0 if preset == "paper" else 0.05,
    }


def get_architecture(preset: str, version: int, shape: tuple[int, ...], num_classes: int) -> dict[str, Any]:
    """Return every field of the architecture."""
    *grid, channels = shape
    ones, threes, nines = ([size] * len(grid) for size in (1, 3, 9))
    steps, final_grid = [], grid
    while math.prod(final_grid) > 27:
        steps.append([2 if size > 4 or 2 * size > max(final_grid) else 1 for size in final_grid])
        final_grid = [math.ceil(size / stride) for size, stride in zip(final_grid, steps[-1], strict=True)]
    *early, first, second, last = [ones] * (3 - len(steps)) + steps

    def create_stem(first_kernel_size: int, *late: tuple[int, list[int]]) -> list[list[Any]]:
        convs = [*((24 if index else 16, strides) for index, strides in enumerate(early)), (32, first), *late]
        widened = [first_kernel_size if stride > 1 else 3 for stride in convs[0][1]]
        return [[filters, threes if index else widened, strides] for index, (filters, strides) in enumerate(convs)]

    second_conv = (48 if channels == 1 else 64, ones)
    compact: dict[str, Any] = {
        "padding": "same",
        "batch_norm": True,
        "pool_size": None,
        "primary_types": min(max(128 // math.prod(final_grid), 8), 32),
        "primary_dim": 8,
        "primary_kernel_size": [3 if stride > 1 else 1 for stride in last],
        "primary_strides": last,
        "capsule_dim": 16,
        "vote_scale": max(num_classes / 10, 1.0),
        "decoder_units": [128, 256],
        "decoder_values": 4096,
        "blocks": [],
        "max_pooling": False,
        "turning": False,
        "jitter": None,
    }
    if len(grid) == 1:
        count = max(math.ceil(math.log2(grid[0] / 64)), 0)
        widths = [32] * max(count - 3, 1) + [48, 64, 96]
        compact["stem"] = [[filters, [7], [2 if index < count else 1]] for index, filters in enumerate(widths)]
        compact |= {"pool_size": [math.ceil(grid[0] / 2**count)], "primary_types": 32}
        compact |= {"primary_kernel_size": ones, "primary_strides": ones}
    elif version == 1:
        third, fourth = (64, 96) if channels == 1 else (96, 128)
        compact["stem"] = create_stem(4, second_conv, (third, second), (fourth, ones))
    else:
        is_narrow = channels == 1 and num_classes <= 10
        compact["stem"] = create_stem(5, *((64 if is_narrow else 96, strides) for strides in (second, ones, ones)))
        compact["primary_types"] //= 2 if is_narrow else 1

    valid = {"padding": "valid", "pool_size": None, "decoder_units": [512, 1024]}
    efficient = [(32, 5, 1), (64, 3, 1), (64, 3, 1), (128, 3, 2)]
    changes: dict[str, dict[str, Any]] = {
        "compact": {},
        "efficient": valid
        | {"stem": [[filters, [size] * len(grid), [stride] * len(grid)] for filters, size, stride in efficient]}
        | {"primary_types": 16, "primary_kernel_size": None},
        "deep": {"stem": create_stem(4, second_conv), "blocks": [[8, 8, ones, False], [8, 8, last, True]]}
        | {"pool_size": None, "primary_types": 8, "primary_kernel_size": threes, "primary_strides": second},
        "paper": valid
        | {"stem": [[256, nines, ones]], "batch_norm": False, "vote_scale": 1.0, "decoder_values": None}
        | {"primary_types": 32, "primary_kernel_size": nines, "primary_strides": [2] * len(grid)},
    }
    return compact | changes[preset]
