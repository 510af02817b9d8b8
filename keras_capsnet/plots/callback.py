"""A Keras callback that plots reconstructions during training."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg

from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.plots.decoding import reconstructions


class ShowReconstructions(keras.callbacks.Callback):
    """Plots the first inputs of `x` and their reconstructions after each epoch.

    Args:
        x: A batch of inputs, of shape (N, *input_shape).
        log_dir: The TensorBoard log directory. If None (the default), a notebook displays one figure and updates it.
        count: The number of inputs to plot. Defaults to 8.

    Raises:
        ValueError: Before the first epoch, if the model has no `ReconstructionDecoder` or `x` does not fit it.
    """

    def __init__(self, x: Any, log_dir: str | Path | None = None, count: int = 8) -> None:
        super().__init__()
        self.x, self.log_dir = np.asarray(x[:count]), log_dir

    def on_train_begin(self, logs: Any = None) -> None:
        adapter = adapt_model(self.model, self.x)
        adapter.validate_inputs(self.x)
        adapter.require_decoder()
        self._display_handle: Any = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        figure = reconstructions(self.model, self.x, len(self.x))
        figure.suptitle(f"Epoch {epoch + 1}")
        if self.log_dir is not None:
            import tensorflow as tf

            (canvas := FigureCanvasAgg(figure)).draw()
            with tf.summary.create_file_writer(str(Path(self.log_dir, "reconstructions"))).as_default():
                tf.summary.image("reconstructions", np.asarray(canvas.buffer_rgba())[None], step=epoch)
        elif self._display_handle is None:
            from IPython.display import display

            self._display_handle = display(figure, display_id=True)
        else:
            self._display_handle.update(figure)
