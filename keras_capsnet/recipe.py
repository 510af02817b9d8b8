"""The configuration of a training run, stored as a TOML file."""

import dataclasses
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import tomli_w

from keras_capsnet import presets
from keras_capsnet.backbones import Backbone, Preset, pretrained
from keras_capsnet.backbones.backbone import distribute_options
from keras_capsnet.calibration.out_of_distribution import validate_known_threshold
from keras_capsnet.data import Augmentation, Data, ReaderOptions, batching, loading, sources, splits
from keras_capsnet.data.dataset import DatasetMetadata
from keras_capsnet.data.readers.dispatch import MNIST_SAMPLE
from keras_capsnet.data.synthetic.variants import get_variant, resolve_task
from keras_capsnet.optimizers import OPTIMIZERS
from keras_capsnet.preprocessing import Preprocessor, windows
from keras_capsnet.schema import Target, get_primary_schema, map_inputs, replace_primary_schema
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task, TaskSpec

_HEADS = ("capsules", "cnn")
_TOML_TABLES = ("augmentation", "architecture", "optimizer_settings")
_OPTIMIZER_SETTINGS = ("warmup", "kernel_rate", "beta_1", "beta_2", "epsilon")


@dataclass(frozen=True)
class Recipe(ReaderOptions):
    """An immutable training configuration: data, model and optimization settings.

    A setting that is None takes its default from the data or the preset. The reader options of `data.load`, such as
    `label_column` and `group`, are settings too.

    Args:
        data: Path or name of the dataset. Defaults to the bundled MNIST sample.
        class_names: Names for data that is labeled by class indices.
        task: `"classification"`, `"regression"` or `"detection"`; or a generated variant, such as `"overlapping"`. By
            default it is detection if the data has object annotations, and otherwise classification.
        validation_share: Fraction of the examples to hold out for validation.
        test_share: Fraction of the examples to hold out for testing, if the dataset has no test split.
        split_seed: Seed of the splits, so that runs with different values of `seed` have the same test examples.
        preset: Name of the architecture preset.
        head: `"capsules"` for the capsule network, or `"cnn"` for its CNN twin with the same stem.
        routing: Name of the routing algorithm.
        routing_iterations: Number of routing iterations.
        reconstruction_weight: Weight of the reconstruction loss. 0 omits the decoder.
        architecture: Overrides of the preset's architecture.
        backbone: A KerasHub preset or a `.keras` file to use instead of the stem.
        fine_tune: Number of further epochs in which the backbone trains too.
        fine_tune_rate: Learning rate of those epochs.
        seed: Seed of the initial weights, the data order and the augmentation.
        epochs: Number of epochs.
        batch_size: Global batch size, over all devices.
        optimizer: `"adam"` or `"muon"`.
        learning_rate: Learning rate of the optimizer.
        weight_decay: Weight decay of the optimizer.
        optimizer_settings: Any of `warmup`, `kernel_rate`, `beta_1`, `beta_2` and `epsilon`.
        balanced: Whether to weight the examples by inverse class frequency.
        patience: Early stopping: the number of epochs without a better validation metric that ends the run.
        keep_best: Whether to keep the weights of the best epoch instead of the last.
        calibrate: Whether to calibrate the final model on the validation split.
        known_threshold: The familiarity below which a calibrated classifier rejects an input. Defaults to 0.01.
        tensorboard: Whether to write TensorBoard logs to the run directory.
        augmentation: Data augmentation settings.

    Raises:
        UserError: If a setting has an invalid type or value.
    """

    data: str = MNIST_SAMPLE
    class_names: list[str] | None = None
    task: str | None = None
    validation_share: float = splits.DEFAULT_VALIDATION_FRACTION
    test_share: float = splits.DEFAULT_TEST_FRACTION
    split_seed: int = 0

    preset: str = "compact"
    head: str = "capsules"
    routing: str | None = None
    routing_iterations: int = 3
    reconstruction_weight: float | None = None
    architecture: dict[str, Any] = field(default_factory=dict)
    backbone: str | None = None
    fine_tune: int = 0
    fine_tune_rate: float = 0.0001

    seed: int = 0
    epochs: int | None = None
    batch_size: int | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    optimizer_settings: dict[str, float] = field(default_factory=dict)
    balanced: bool = False
    patience: int | None = None
    keep_best: bool = False
    calibrate: bool = True
    known_threshold: float | None = None
    tensorboard: bool = False
    augmentation: Augmentation = field(default_factory=lambda: Augmentation(shift=None))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_preset()
        self.task_spec.require_supported(self)
        for name, value in vars(self).items():
            if value is None:
                continue
            if name in ("data", "backbone") and not isinstance(value, str):
                raise UserError(f"{name} must be a quoted string; received {value!r}.")
            if name == "class_names" and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
                raise UserError(f'class_names must be a list of strings, such as ["cat", "dog"]; received {value!r}.')
            if name in ("epochs", "batch_size", "patience", "routing_iterations", "seed", "split_seed"):
                arguments.validate_integer(name, value, min_value=0 if "seed" in name else 1)
            if name == "seed":
                arguments.validate_number(name, value, max_value=2**32 - 1)
            if name in ("learning_rate", "fine_tune_rate", "weight_decay", "reconstruction_weight"):
                arguments.validate_number(name, value)
            if name == "known_threshold":
                validate_known_threshold(value)
            if name in ("optimizer", "head"):
                arguments.validate_choice(name, value, OPTIMIZERS if name == "optimizer" else _HEADS)
            if name in ("balanced", "keep_best", "calibrate", "tensorboard"):
                arguments.validate_boolean(name, value)
        arguments.validate_integer("fine_tune", self.fine_tune, min_value=0)
        for name, value in self.optimizer_settings.items():
            arguments.validate_number(
                arguments.validate_choice("A setting of [optimizer_settings]", name, _OPTIMIZER_SETTINGS), value
            )

    @property
    def task_spec(self) -> TaskSpec:
        return resolve_task(self.task)

    @property
    def is_generated(self) -> bool:
        """Whether `task` names a variant that generates examples from the data."""
        return get_variant(self.task) is not None

    def infer_task(self) -> Self:
        """Return a copy whose `task` is set, if it is unset and the data implies one."""
        return dataclasses.replace(self, task=sources.infer_task(self.data, self.task))

    def get_preset(self) -> Preset:
        """Return the preset with the task's defaults."""
        return self.task_spec.capsule_model.get_preset(self.preset)

    def merge_settings(self, settings: dict[str, Any]) -> Self:
        """Return a copy with `settings` applied. TOML tables are merged key by key."""
        for name, value in settings.items():
            arguments.validate_choice("A recipe's setting", name, vars(self))
            if name in _TOML_TABLES and not isinstance(value, dict):
                raise UserError(f"{name} must be a TOML table, [{name}]; received {value!r}.")
        for name in settings.get("augmentation", {}):
            arguments.validate_choice("A setting of [augmentation]", name, vars(self.augmentation))
        current = dataclasses.asdict(self)
        merged = {name: {**current[name], **settings.get(name, {})} for name in _TOML_TABLES}
        # With named inputs, a resolved architecture has a table for each. A new value applies to all of them.
        shared = {
            name: value for name, value in settings.get("architecture", {}).items() if not isinstance(value, dict)
        }
        for name, table in self.architecture.items():
            if isinstance(table, dict):
                merged["architecture"][name] = table | shared | settings.get("architecture", {}).get(name, {})
        return dataclasses.replace(
            self, **{**settings, **merged, "augmentation": Augmentation(**merged["augmentation"])}
        )

    def apply_overrides(self, overrides: dict[str, Any]) -> Self:
        """Like `merge_settings`, but a new preset or optimizer discards the values resolved for the previous one."""
        recipe = self
        if self.optimizer_settings and overrides.get("preset", self.preset) != self.preset:
            recipe = dataclasses.replace(recipe, architecture={})
        if overrides.get("optimizer") == "adam":
            adam_settings = {name: value for name, value in self.optimizer_settings.items() if name != "kernel_rate"}
            recipe = dataclasses.replace(recipe, optimizer_settings=adam_settings)
        return recipe.merge_settings(overrides)

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read a recipe from a TOML file.

        Args:
            path: Path of a UTF-8 file.

        Returns:
            The recipe, with defaults for the settings that the file omits.

        Raises:
            UserError: If the file is not valid TOML, or a setting is unknown or invalid.
        """
        try:
            return cls().merge_settings(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
        except (UserError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"In the recipe {path}: {error}") from error

    def as_dict(self) -> dict[str, Any]:
        """Return the settings that are set. TOML has no null, so None in `architecture` becomes `false`."""
        augmentation = {name: value for name, value in vars(self.augmentation).items() if value is not None}
        settings = {"data": self.data, **dataclasses.asdict(self)}
        settings |= {"architecture": _replace_none(self.architecture), "augmentation": augmentation}
        return {name: value for name, value in settings.items() if value not in (None, {})}

    def as_toml(self) -> str:
        return tomli_w.dumps(self.as_dict())

    def infer_metadata(self, source: sources.Source) -> DatasetMetadata:
        """Return the splits and input schema of `source`. Image files are read at the backbone's input size, if any."""
        dataset = loading.infer_metadata(source, self.task, self.validation_share, self.test_share, self.split_seed)
        input_schema = dataset.reads
        if self.backbone and not self.input_shape and source.image_files:
            shape = pretrained.load_shared(self.backbone).input_shape or ()
            input_schema = replace_primary_schema(input_schema, shape=shape) if len(shape) == 3 else input_schema
        return dataclasses.replace(dataset, reads=self.preserve_aspect_ratio(input_schema, source))

    def preserve_aspect_ratio(self, input_schema: Any, source: sources.Source) -> Any:
        """Return `input_schema` with a `short_side` for the image files of `source`, if the model estimates poses."""
        images = source.image_files
        if (
            self.is_generated
            or source.has_object_labels
            or not images
            or not self.architecture.get("turning", self.preset == "pose")
        ):
            return input_schema
        short_side = windows.choose_short_side(images.metadata.shapes[:, :2], get_primary_schema(input_schema).grid)
        return replace_primary_schema(input_schema, short_side=short_side)

    def load_data(self) -> Data:
        recipe = self.infer_task()
        source = sources.read_source(self.data, self.copy_options(), recipe.task_spec)
        sources.require_used_options(source, source.options)
        return loading.load_examples(recipe.infer_metadata(source), source, self.batch_size)

    def resolve_target(self, data: DatasetMetadata) -> Target:
        """Return the target of `data`, with the recipe's `class_names` if it has any."""
        if self.class_names is None or tuple(self.class_names) == data.target.names:
            return data.target
        if not data.target.has_default_names:
            raise UserError(
                "class_names requires data that is labeled by class indices from 0; this data has the classes "
                f"{arguments.format_list(data.target.names)}. Remove class_names."
            )
        return data.target.rename(self.class_names)

    def resolve_defaults(self, data: DatasetMetadata) -> Self:
        """Return a copy in which every unset setting and architecture value is derived from `data` or the preset."""
        self._validate_backbone_settings()
        self.augmentation.validate_schema(data.reads, data.target)
        self.resolve_target(data)
        if (self.patience or self.keep_best) and "validation" not in data.sizes:
            raise UserError("patience and keep_best require a validation split. Set validation_share above 0.")
        preset = self.get_preset()
        schedule = self.task_spec.get_default_schedule(data.target, data.sizes["train"])
        batch_size, epochs = schedule or _get_default_batch_size_and_epochs(data, bool(self.backbone))
        defaults = {
            "input_shape": list(data.primary_schema.shape),
            "routing": preset.routing,
            "batch_size": batch_size,
            "epochs": epochs,
            "reconstruction_weight": 0.0
            if self.backbone or isinstance(data.reads, dict)
            else preset.get_reconstruction_weight(data.reads.size),
            "optimizer": preset.optimizer_name,
            "learning_rate": preset.learning_rate,
            "weight_decay": preset.weight_decay,
        }
        recipe = self.merge_settings({name: value for name, value in defaults.items() if getattr(self, name) is None})
        augmentation = self.task_spec.get_default_augmentation(data.target, recipe._can_overfit_images(data))
        unset = {name: value for name, value in augmentation.items() if getattr(self.augmentation, name) is None}
        recipe = recipe.merge_settings({"augmentation": unset})
        optimizer_defaults = OPTIMIZERS[str(recipe.optimizer)]().get_config()
        return dataclasses.replace(
            recipe,
            architecture=map_inputs(presets.Architecture.get_config, self._resolve_architecture(data)),
            optimizer_settings={
                name: self.optimizer_settings.get(name, optimizer_defaults[name])
                for name in _OPTIMIZER_SETTINGS
                if name in optimizer_defaults
            },
        )

    def _can_overfit_images(self, data: DatasetMetadata) -> bool:
        """Return whether many epochs see few images, and no setting needs them intact, as pose estimation does."""
        is_compatible = not (
            self.backbone or self.is_generated or self.augmentation.swaps or isinstance(data.reads, dict)
        )
        can_overfit = (
            data.primary_schema.modality == "image" and data.sizes["train"] <= 5000 and (self.epochs or 0) >= 20
        )
        return is_compatible and can_overfit and not self._resolve_architecture(data).turning

    def _validate_backbone_settings(self) -> None:
        if self.fine_tune and not self.backbone:
            raise UserError(f"fine_tune={self.fine_tune} requires a backbone. Set one with --backbone.")
        if self.backbone and self.is_generated:
            raise UserError(
                f"task={self.task!r} generates new examples in each epoch, so the features of a backbone cannot be "
                "cached. Remove task or backbone."
            )
        if self.backbone and self.reconstruction_weight and not self.fine_tune:
            raise UserError(
                f"reconstruction_weight={self.reconstruction_weight} with a backbone requires fine_tune, without which "
                "the decoder is not trained. Set reconstruction_weight to 0."
            )

    def _resolve_architecture(self, data: DatasetMetadata) -> Any:
        """Return the `Architecture`, or a dict with that of each named input."""
        if self.backbone:
            return self.build_backbone(data, self.architecture).architecture
        parent_count = self.task_spec.count_parents(data.target)
        if isinstance(data.reads, dict):
            options = distribute_options(data.reads, self.get_preset(), self.architecture, None)
            return {
                name: preset.resolve_architecture(data.input_shape[name], parent_count, overrides)
                for name, (preset, overrides, _) in options.items()
            }
        return self.get_preset().resolve_architecture(data.input_shape, parent_count, self.architecture)

    def build_backbone(self, data: DatasetMetadata, architecture: dict[str, Any]) -> Backbone:
        """Build the graph up to the head, on the shared instance of the pretrained network."""
        network, parent_count = pretrained.load_shared(str(self.backbone)), self.task_spec.count_parents(data.target)
        return Backbone(Preprocessor(data.reads), self.get_preset(), parent_count, architecture, network, None)

    def build_model(self, data: DatasetMetadata) -> Task:
        """Build and compile the model. The recipe must come from `resolve_defaults`."""
        options: dict[str, Any] = {
            "preset": self.preset,
            "architecture": self.architecture,
            "backbone": self.backbone or None,
        }
        task, model_class = self.task_spec, self.task_spec.twin_model
        if self.head == "capsules":
            model_class = task.capsule_model
            options |= {name: getattr(self, name) for name in task.capsule_settings}
        model = model_class(data.reads, self.resolve_target(data), **options)
        optimizer_options: dict[str, Any] = {"weight_decay": self.weight_decay or None, **self.optimizer_settings}
        model.compile(OPTIMIZERS[str(self.optimizer)](float(self.learning_rate or 0), **optimizer_options))
        return model


def _replace_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _replace_none(item) for name, item in value.items()}
    return False if value is None else value


def _get_default_batch_size_and_epochs(data: DatasetMetadata, has_backbone: bool) -> tuple[int, int]:
    """Choose the epochs so that a run processes a roughly constant number of examples."""
    example_count, batch_size = data.sizes["train"], data.default_batch_size
    example_budget, min_epochs, max_epochs = (20_000, 5, 50) if has_backbone else (100_000, 10, 200)
    # Longer runs on images gain little accuracy: see docs/results.md.
    if data.primary_schema.modality == "image" and example_count >= 500 and not has_backbone:
        batch_size, max_epochs = max(batch_size, batching.choose_batch_size(data.input_shape, 32)), 100
    return min(batch_size, example_count), min(max(example_budget // example_count, min_epochs), max_epochs)
