"""Running a search: an oracle proposes configurations, and each is trained as one regular run per seed.

The run directories are the only persistent state. To resume a search, a new oracle replays its proposals from the
start, and finished runs return immediately. keras-tuner's state files, which a crash can truncate, are written to a
temporary directory.
"""

import dataclasses
import gc
import itertools
import math
import os
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import keras
import keras_tuner
import numpy as np
import tensorflow as tf

from keras_capsnet.data import Data, ReaderOptions, splits
from keras_capsnet.evaluation import scoring
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import outputs, progress
from keras_capsnet.support.errors import UserError
from keras_capsnet.train import runs, train
from keras_capsnet.train.data_summary import log_run_start
from keras_capsnet.train.manifest import RunManifest, RunRequest
from keras_capsnet.tuning import results, space
from keras_capsnet.tuning.derived_runs import derive_run
from keras_capsnet.tuning.oracle import OBJECTIVE, Proposal
from keras_capsnet.tuning.plan import Candidate, SearchPlan, apply_candidate

SUMMARY_FILE = "summary.txt"
# The settings that affect how the data is loaded.
_DATA_SETTINGS = {
    *vars(ReaderOptions()),
    "data",
    "task",
    "validation_share",
    "test_share",
    "split_seed",
    "preset",
    "backbone",
}


class _Search:
    """Creates the trials of one search, with their recipes and their data."""

    def __init__(self, request: RunRequest, manifest: RunManifest, plan: SearchPlan, directory: Path) -> None:
        self.plan, self.recipe, self._directory = plan, manifest.recipe, directory
        self._requested_recipe, self.data = request.recipe, request.load_data(manifest)
        self._data_cache: dict[str, Data] = {}  # at most one entry
        self.candidates = plan.list_candidates(self.recipe if "preset" not in plan.space else self._requested_recipe)
        for name in plan.space.keys() & _DATA_SETTINGS:
            for value in plan.space[name]:
                self.load_data({name: value})

    def create_trial(self, proposal: Proposal) -> results.Trial:
        candidate = self.candidates[proposal.candidate]
        epochs = proposal.epochs or candidate.get("epochs") or self.recipe.epochs or 1
        return results.Trial(
            candidate,
            epochs,
            self._directory,
            range(self.recipe.seed, self.recipe.seed + self.plan.seeds),
            self.recipe.task_spec.monitor,
        )

    def load_data(self, candidate: Candidate) -> Data:
        """Load the data with the settings of `candidate`. All candidates must be evaluated on the same examples."""
        overrides = {name: value for name, value in candidate.items() if name in _DATA_SETTINGS}
        if overrides and repr(overrides) not in self._data_cache:
            data = self._requested_recipe.apply_overrides(overrides).load_data()
            if _describe_splits(data) != _describe_splits(self.data):
                raise UserError(
                    f"Searching {overrides} changes the validation or test examples, so the metrics would not be "
                    "comparable. Run a search for each value."
                )
            self._data_cache = {repr(overrides): data}
        return self._data_cache[repr(overrides)] if overrides else self.data

    def create_recipe(self, trial: results.Trial, data: Data) -> Recipe:
        settings = space.convert_to_settings(trial.hyperparameters)
        if trial.hyperparameters.keys() <= space.DEFAULT_VALUES.keys():  # no recipe default depends on these
            return self.recipe.merge_settings({**settings, "epochs": trial.epochs})
        before = self._requested_recipe.resolve_defaults(self.data)
        after = self._requested_recipe.apply_overrides(settings).resolve_defaults(data)
        recipe = apply_candidate(self.recipe, before, after, trial.hyperparameters)
        return recipe.merge_settings({"epochs": trial.epochs})

    def find_equivalent_run(self, trial: results.Trial, recipe: Recipe) -> Path | None:
        """Return a finished run whose weights are those that `recipe`, of one seed of `trial`, would train."""
        names = recipe.task_spec.inference_settings
        if recipe.patience or recipe.keep_best:  # the validation metric then selects the weights
            return None
        for values in itertools.product(*(self.plan.space[name] for name in names)):
            hyperparameters = trial.hyperparameters | dict(zip(names, values, strict=True))
            directory = dataclasses.replace(trial, hyperparameters=hyperparameters).run_directories[recipe.seed]
            if runs.read_final_metrics(directory):
                return directory
        return None

    def run_trials(self) -> list[results.Trial]:
        """Run the search and return the proposed trials. In a distributed search, only the chief has them."""
        indices = range(len(self.candidates))
        started = [index for index in indices if self.create_trial(Proposal(index, 0)).directory.exists()]
        oracle = self.plan.create_oracle(self.recipe, self.candidates, started)
        with tempfile.TemporaryDirectory() as temporary_directory, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")  # the score of a failed trial is NaN
            try:
                _Tuner(self, oracle, temporary_directory).search()
            except keras_tuner.errors.FatalError as error:
                raise error.__cause__ or error from None
        proposals = sorted(Proposal(**trial.hyperparameters.values) for trial in oracle.trials.values())
        return list(map(self.create_trial, proposals))


def _describe_splits(data: Data) -> list[Any]:
    labels = {split: examples.labels.tobytes() for split, examples in data.examples.items() if split != "train"}
    return [splits.encode_masks(data.held_out), data.task, data.target, labels]


class _Tuner(keras_tuner.engine.base_tuner.BaseTuner):
    def __init__(self, search: _Search, oracle: keras_tuner.Oracle, state_directory: str) -> None:
        super().__init__(oracle, directory=state_directory)
        self._search = search

    def run_trial(self, trial: Any) -> dict[str, float]:
        trial = self._search.create_trial(Proposal(**trial.hyperparameters.values))
        try:
            try:
                self._train_seeds(trial)
            except UserError as error:
                message = " ".join(str(error).split())
                progress.console.print(f"Trial {trial.directory.name} failed: {message}")
                outputs.write_text(trial.directory / results.FAILURE_FILE, message)
                return {OBJECTIVE: math.nan}  # marks the trial as failed without printing a traceback
        except Exception as error:  # not caused by the hyperparameters, so abort the search
            raise keras_tuner.errors.FatalError from error
        return {OBJECTIVE: trial.score}

    def _train_seeds(self, trial: results.Trial) -> None:
        for seed, run_directory in trial.run_directories.items():
            if runs.read_final_metrics(run_directory) is None:
                progress.console.print(f"Trial {trial.directory.name}, seed {seed}")
                data = self._search.load_data(trial.hyperparameters)
                recipe = self._search.create_recipe(trial, data).merge_settings({"seed": seed})
                if source_directory := self._search.find_equivalent_run(trial, recipe):
                    derive_run(recipe, run_directory, data, source_directory)
                else:
                    train(recipe, run_directory, data, test=False, strategy=tf.distribute.get_strategy())
                keras.backend.clear_session()
                gc.collect()


def run_search(recipe: Recipe, plan: SearchPlan, directory: Path | None = None) -> tuple[Path, dict[str, Any]] | None:
    """Run or resume a search, and return its directory and the best run's metrics. Workers of a chief return None."""
    request = RunRequest(recipe := recipe.infer_task(), dataclasses.asdict(plan))
    space.require_searchable(plan.space, recipe.task_spec)
    directory, manifest = runs.resolve_run_directory(request, directory)
    if "validation" not in manifest.dataset.sizes:
        raise UserError("A search requires a validation split. Set validation_share above 0.")
    if recipe.head != "capsules":
        raise UserError(f'A search requires head="capsules"; received head="{recipe.head}".')
    is_worker = "KERASTUNER_ORACLE_IP" in os.environ and "chief" not in os.environ.get("KERASTUNER_TUNER_ID", "")
    if metrics := runs.read_final_metrics(directory):
        return None if is_worker else (directory, metrics)
    search = _Search(request, manifest, plan, directory)
    if is_worker:
        log_run_start(search.data, None, tf.distribute.get_strategy())
        search.run_trials()
        return None
    with runs.lock_run_directory(directory, manifest):
        log_run_start(search.data, directory, tf.distribute.get_strategy())
        return directory, _save_results(search, search.run_trials(), directory)


def _save_results(search: _Search, trials: list[results.Trial], directory: Path) -> dict[str, Any]:
    """Write the results, and copy the best run into `directory`. Only that run is evaluated on the test split."""
    table, table_path = results.build_trial_table(trials), directory / "trials.csv"
    outputs.write_csv(table_path, table)
    if not (finished_trials := [trial for trial in trials if trial.is_finished]):
        raise UserError(f"Every trial failed; {table_path} lists the errors. The first: {table[0]['error']}")
    best_trial = results.select_best_trial(finished_trials)
    data = search.load_data(best_trial.hyperparameters)
    summary = results.format_summary(table, finished_trials, len(data.examples["validation"]))
    outputs.write_text(directory / SUMMARY_FILE, summary)
    with outputs.replace_file(directory / "trials.png") as temporary_path:
        results.plot_trials(table, finished_trials).savefig(temporary_path, dpi=120)
    best_run = list(best_trial.run_directories.values())[int(np.argmax(best_trial.monitor.sign * best_trial.values))]
    for name in (runs.MODEL_FILE, runs.RECIPE_FILE, runs.HISTORY_FILE):
        with outputs.replace_file(directory / name) as temporary_path:
            shutil.copyfile(best_run / name, temporary_path)
    metrics = {**runs.read_json(best_run / runs.METRICS_FILE), "best": best_trial.hyperparameters}
    metrics |= scoring.compute_test_metrics(runs.load_task_model(directory), data)
    outputs.write_json(directory / runs.METRICS_FILE, metrics)
    return metrics
