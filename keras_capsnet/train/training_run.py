"""The steps of one training run: restoring, fitting, calibrating and saving."""

import math
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf

from keras_capsnet import calibration
from keras_capsnet.backbones import pretrained
from keras_capsnet.callbacks import BatchNormRecalibrator, CollapseMonitor
from keras_capsnet.data import Data, batching
from keras_capsnet.evaluation import scoring
from keras_capsnet.layers import InputScaling
from keras_capsnet.optimizers import OPTIMIZERS
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import memory, outputs, progress
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task
from keras_capsnet.tasks.training import require_memory
from keras_capsnet.train import cluster, features, runs
from keras_capsnet.train.checkpoints import CHECKPOINT_FILE, TrainingCheckpoint


class TrainingRun:
    """One worker's part in training the model of a resolved recipe."""

    def __init__(self, recipe: Recipe, data: Data, directory: Path, strategy: tf.distribute.Strategy) -> None:
        self.recipe, self.data, self.directory, self.strategy = recipe, data, directory, strategy
        self.batch_size, self.epochs = cast(int, recipe.batch_size), cast(int, recipe.epochs)
        self.is_chief = cluster.is_chief(strategy)
        self._checkpoint_path = directory / CHECKPOINT_FILE if self.is_chief else None
        cluster.require_divisible_batch_size(strategy, self.batch_size)
        keras.utils.set_random_seed(recipe.seed)
        with strategy.scope():
            self.model = recipe.build_model(data)
            self.checkpoint = TrainingCheckpoint(self.model, recipe, self._checkpoint_path)
        require_memory(self.model, self.batch_size // strategy.num_replicas_in_sync)

    def train_model(self) -> None:
        """Restore the checkpoint, if there is one, and run the remaining epochs."""
        self._restore_checkpoint()
        if self.is_chief:
            runs.save_recipe(self.recipe, self.directory)
        if not self.checkpoint.is_finished:
            self._fit_model()

    def _restore_checkpoint(self) -> None:
        path = self._checkpoint_path
        if content := cluster.broadcast_from_chief(self.strategy, path.read_bytes() if path and path.exists() else b""):
            self.checkpoint.restore_state(content)
            progress.console.print(f"Resuming after epoch {len(self.checkpoint.history)}.")

    def _sample_training_examples(self) -> tuple[np.ndarray, np.ndarray]:
        examples = self.data.examples["train"]
        rows = np.random.default_rng(0).permutation(len(examples))[
            : batching.choose_batch_size(examples.input_shape, 1024)
        ]
        return examples.read(rows), examples.labels[rows]

    def _prepare_fit(self, epochs: range) -> dict[str, Any]:
        """Fix the model's scales, and return the arguments of `fit` that depend on the form of the data."""
        examples, recipe = self.data.examples["train"], self.recipe

        def create_dataset(shard: slice) -> tf.data.Dataset:
            dataset = examples.to_dataset(
                self.batch_size,
                seed=recipe.seed,
                epochs=epochs,
                augmentation=recipe.augmentation,
                num_classes=self.data.target.size,
                shard=shard,
            )
            if recipe.balanced:
                return recipe.task_spec.balance_dataset(dataset, examples.labels, self.data.target)
            return dataset

        x_sample, y_sample = self._sample_training_examples()
        self.model.preprocessor.adapt(x_sample)
        self.model.adapt_to_labels(examples.labels)
        # `fit` cannot sample a distributed dataset, and its sample would depend on where a run resumed.
        return {
            "x": cluster.distribute_dataset(self.strategy, create_dataset, self.batch_size),
            "callbacks": [BatchNormRecalibrator(x_sample), CollapseMonitor(x_sample, y_sample)],
        }

    def _fit_model(self) -> None:
        steps_per_epoch = self.recipe.task_spec.count_epoch_steps(len(self.data.examples["train"]), self.batch_size)
        epochs = range(len(self.checkpoint.history), self.epochs)
        arguments, validation = self._prepare_fit(epochs), self.data.examples.get("validation")
        with (
            progress.show_bar("Training", steps_per_epoch * len(epochs)) as advance,
            memory.convert_out_of_memory_error(self.batch_size, "Start a new run with a smaller --batch-size."),
        ):
            arguments["callbacks"] += [self.checkpoint, progress.ProgressCallback(advance)]
            if self.recipe.tensorboard and self.is_chief:
                arguments["callbacks"].insert(0, keras.callbacks.TensorBoard(self.directory / "tensorboard"))
            self.model.fit(
                **arguments,
                epochs=epochs.stop,
                initial_epoch=epochs.start,
                steps_per_epoch=steps_per_epoch,
                validation_data=validation and validation.to_dataset(self.batch_size),
                shuffle=False,
                verbose=0,
            )

    def build_final_model(self) -> Task:
        """Return a non-distributed copy with the best or last weights, and an optimizer ready for a new cycle."""
        model = self.recipe.build_model(self.data)
        model.set_weights(self.checkpoint.best_weights or self.model.get_weights())
        model.optimizer.build(model.trainable_variables)
        model.optimizer.set_weights([variable.numpy() for variable in self.model.optimizer.variables])
        model.optimizer.plan_cycle(0)
        model.origin, model.seen_examples = self.data.origin, self.data.seen_examples
        return model

    def _calibrate_model(self, model: Task) -> None:
        validation = self.data.examples.get("validation")
        try:
            if validation is None:
                raise UserError("There is no validation split.")
            rows = np.sort(np.random.default_rng(0).permutation(len(validation))[: calibration.MAX_EXAMPLES])
            chunks = np.array_split(
                rows, math.ceil(len(rows) / batching.choose_batch_size(validation.input_shape, 2**14))
            )
            options = self.recipe.task_spec.get_calibration_options(self.recipe)
            model.calibrate(((validation.read(chunk), validation.labels[chunk]) for chunk in chunks), **options)
        except UserError as error:
            progress.console.print(f"The model is not calibrated. {error}")

    def save_results(self, model: Task, test: bool) -> dict[str, Any]:
        """Calibrate and evaluate `model`, write the outputs, delete the checkpoint, and return the metrics."""
        if self.recipe.calibrate and model.calibration_class:
            self._calibrate_model(model)
        history, monitor = self.checkpoint.history, self.recipe.task_spec.monitor
        selected_epoch = history[self.checkpoint.best_epoch - 1 if self.recipe.keep_best else -1]
        metrics = {
            monitor.test_key: None,
            **(scoring.compute_test_metrics(model, self.data) if test else {}),
            monitor.validation_key: selected_epoch.get(monitor.log_key),
            "train_seconds": round(self.checkpoint.train_seconds, 2),
            "epochs": len(history),
            "kept_epoch": selected_epoch["epoch"],
            "calibrated": model.calibration is not None,
            "parameters": model.count_params(),
            "examples": {split: len(examples) for split, examples in self.data.examples.items()},
        }
        runs.save_model(model, self.directory)
        outputs.write_csv(self.directory / runs.HISTORY_FILE, history)
        outputs.write_json(self.directory / runs.METRICS_FILE, metrics)
        outputs.remove_file(self.directory / CHECKPOINT_FILE)
        return metrics


class PatchTrainingRun(TrainingRun):
    """Trains a model whose `fit` samples its own batches from whole frames."""

    def _prepare_fit(self, epochs: range) -> dict[str, Any]:
        dataset = self.data.train
        dataset.target = self.recipe.resolve_target(self.data)
        return {"x": dataset, "batch_size": self.batch_size, "seed": self.recipe.seed, "callbacks": []}


class BackboneTrainingRun(TrainingRun):
    """Trains the head on cached backbone features as a nested run, then the full model for `fine_tune` epochs."""

    def train_model(self) -> None:
        progress.console.print("Computing the backbone's features.")
        head_recipe, head_data = features.prepare_head_training(self.recipe, self.data)
        head_run = TrainingRun(head_recipe, head_data, self.directory / runs.HEAD_DIRECTORY, self.strategy)
        head_run.train_model()
        for layer in head_run.build_final_model().layers:
            if layer.weights and not isinstance(layer, InputScaling):
                self.model.get_layer(layer.name).set_weights(layer.get_weights())
        self.model.preprocessor.adapt(self._sample_training_examples()[0])
        if self.recipe.fine_tune:
            self._fine_tune_model()
        self.checkpoint.prepend_stage(head_run.checkpoint)
        if self.is_chief:
            runs.save_recipe(self.recipe, self.directory)

    def _fine_tune_model(self) -> None:
        self.epochs = self.recipe.fine_tune
        with self.strategy.scope():
            pretrained.unfreeze(self.model.backbone)
            self.model.compile(OPTIMIZERS["adam"](self.recipe.fine_tune_rate))
            stage_recipe = self.recipe.merge_settings({"epochs": self.epochs})
            self.checkpoint = TrainingCheckpoint(self.model, stage_recipe, self._checkpoint_path)
        progress.console.print("Fine-tuning the whole model.")
        super().train_model()

    def build_final_model(self) -> Task:
        """Return a non-distributed copy with a frozen backbone and a new optimizer."""
        if self.checkpoint.best_weights:
            self.model.set_weights(self.checkpoint.best_weights)
        model = self.recipe.build_model(self.data)
        model.set_weights(self.model.get_weights())
        model.optimizer.build(model.trainable_variables)
        model.origin, model.seen_examples = self.data.origin, self.data.seen_examples
        return model

    def save_results(self, model: Task, test: bool) -> dict[str, Any]:
        metrics = super().save_results(model, test)
        outputs.remove_directory(self.directory / runs.HEAD_DIRECTORY)
        return metrics
