"""A plot of labeled training examples, with which a user can verify that a dataset was read correctly."""

import math

import numpy as np

from keras_capsnet.data import Data
from keras_capsnet.plots.drawing import Figure, create_panel_grid, format_label, plot_input
from keras_capsnet.schema import list_inputs
from keras_capsnet.tasks import get_task

_COLUMN_COUNT, _MAX_EXAMPLES, _MAX_CANDIDATES = 6, 18, 2000
_FRAME_PANEL_WIDTH, _FRAME_SIZE = 3.2, 280  # in inches and in pixels


def plot_examples(data: Data) -> Figure:
    """Plot training examples as a model receives them, sampled round-robin from the strata of the labels."""
    train, target = data.examples["train"], data.target
    candidates = np.random.default_rng(0).permutation(len(train))[:_MAX_CANDIDATES]
    strata = target.compute_strata(train.labels[candidates])
    ranks_in_stratum = np.array([np.count_nonzero(strata[:index] == stratum) for index, stratum in enumerate(strata)])
    selected = np.argsort(ranks_in_stratum, kind="stable")[:_MAX_EXAMPLES]
    indices = candidates[selected[np.argsort(strata[selected], kind="stable")]]
    row_count = math.ceil(len(indices) / _COLUMN_COUNT)
    schema, task = data.primary_schema, get_task(target.task_name)
    panel_width = _FRAME_PANEL_WIDTH if task.has_object_labels else 1.4
    figure, grid = create_panel_grid(schema, row_count, _COLUMN_COUNT, panel_width)
    figure.set_figheight(figure.get_figheight() + 0.2 * len(grid))
    captions = target.format_labels(train.labels[indices])
    for axes, index, caption in zip(grid.flat, indices, captions, strict=False):
        example = list_inputs(train.read(np.array([index])))[0][0]
        if task.has_object_labels:
            axes.imshow(task.draw_labels(schema, target, example, train.labels[index], _FRAME_SIZE))
            axes.set(xticks=[], yticks=[])
        else:
            plot_input(axes, schema, example)
        axes.set_xlabel(format_label(caption), fontsize=9)
    for axes in grid.flat[len(indices) :]:
        axes.set_visible(False)
    return figure
