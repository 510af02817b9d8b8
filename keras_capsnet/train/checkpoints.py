"""Single-file checkpoints of the full training state, from which a run resumes deterministically."""

import io
import json
import time
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_capsnet.recipe import Recipe
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError

CHECKPOINT_FILE = "checkpoint.npz"


class TrainingCheckpoint(keras.callbacks.Callback):
    """Tracks the history and the best weights, applies early stopping, and saves the state after each epoch.

    The equivalent Keras callbacks lose their state on a restart, and do not write their files atomically.

    Args:
        model: The compiled model, whose variables and optimizer variables are saved.
        recipe: Provides `epochs`, `patience` and `keep_best`.
        path: The checkpoint file, or None on a worker that writes no files.
    """

    def __init__(self, model: keras.Model, recipe: Recipe, path: Path | None) -> None:
        super().__init__()
        self._recipe, self._path = recipe, path
        model.optimizer.build(model.trainable_variables)
        self._variables = [*model.variables, *model.optimizer.variables]
        self.history: list[dict[str, float]] = []
        self.train_seconds = 0.0
        self.best_weights: list[np.ndarray] = []
        self._stage_start_index = 0

    @property
    def best_epoch(self) -> int:
        """The 1-based epoch with the best validation metric. Ties go to the lowest validation loss."""
        stage_history, monitor = self.history[self._stage_start_index :], self._recipe.task_spec.monitor
        return int(max(stage_history, key=lambda row: (monitor.sign * row[monitor.log_key], -row["val_loss"]))["epoch"])

    @property
    def is_finished(self) -> bool:
        epoch_count, patience = len(self.history), self._recipe.patience
        if epoch_count == self._recipe.epochs:
            return True
        return bool(epoch_count and patience and epoch_count - self.best_epoch >= patience)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch_start_time = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        row = {name: float(np.mean(value)) for name, value in logs.items()}
        if not np.isfinite(row["loss"]):
            raise UserError(f"The loss became {row['loss']} in epoch {epoch + 1}. Use a lower learning_rate.")
        self.history.append({"epoch": epoch + 1, **row})
        self.train_seconds += time.perf_counter() - self._epoch_start_time
        if self._recipe.keep_best and self.best_epoch == epoch + 1:
            self.best_weights = self.model.get_weights()
        self.model.stop_training = self.is_finished
        # Reading a variable can be a collective operation, so every worker must do it.
        arrays = {f"variable_{index}": variable.numpy() for index, variable in enumerate(self._variables)}
        arrays |= {f"best_{index}": weight for index, weight in enumerate(self.best_weights)}
        if self._path:
            with outputs.replace_file(self._path) as temporary_path:
                np.savez(temporary_path, json.dumps({"history": self.history, "seconds": self.train_seconds}), **arrays)

    def prepend_stage(self, previous: TrainingCheckpoint) -> None:
        """Prepend the history of the `previous` stage and add its time. Call this only after training."""
        offset = len(previous.history)
        self._stage_start_index = offset if self.history else 0
        self.train_seconds += previous.train_seconds
        self.history = [*previous.history, *({**row, "epoch": row["epoch"] + offset} for row in self.history)]

    def restore_state(self, content: bytes) -> None:
        """Load the variables, best weights and history from the `content` of a checkpoint file."""
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as arrays:
                for index, variable in enumerate(self._variables):
                    variable.assign(arrays[f"variable_{index}"])
                self.best_weights = [arrays[name] for name in arrays.files if name.startswith("best_")]
                state = json.loads(arrays["arr_0"].item())
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise UserError(f"{self._path} is corrupt ({error}). Delete it to restart the run.") from error
        self.history, self.train_seconds = state["history"], state["seconds"]
