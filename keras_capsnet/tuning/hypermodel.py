"""A keras-tuner hypermodel for `CapsNet`, and loading the best model of its search."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import keras_tuner

from keras_capsnet import presets
from keras_capsnet.optimizers import OPTIMIZERS
from keras_capsnet.schema import Target
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task, get_task
from keras_capsnet.tasks.serialization import ArchitectureMismatchError, load_model
from keras_capsnet.tuning import space

_TRAINING_SETTINGS = ("learning_rate", "optimizer", "weight_decay", "batch_size")
_SEARCHABLE_SETTINGS = tuple(dict.fromkeys((*space.DEFAULT_VALUES, "preset", *_TRAINING_SETTINGS)))


class CapsNetHyperModel(keras_tuner.HyperModel):
    """Builds compiled `CapsNet` models for any keras-tuner tuner. By default it searches 1 to 5 `routing_iterations`.

    A hyperparameter that is passed to the tuner takes precedence over `options`, and can also name any field of the
    architecture.

    Args:
        input_shape: Shape of one example, without the batch axis.
        num_classes: Number of classes. Or a target, such as `data.load(...).target`, which selects its task's model.
        name: Name of the hypermodel.
        tunable: Whether the tuner searches the hyperparameters that this hypermodel defines.
        **options: `routing_iterations`, `capsule_dim`, `primary_dim`, `reconstruction_weight`, `learning_rate` and
            `routing` each accept True to search their default values, a list of values to search, or one fixed value.
            `preset`, `optimizer`, `weight_decay` and `batch_size` accept a list or one value. All other arguments are
            passed to `CapsNet`.

    Raises:
        UserError: If a list of values is empty or contains an invalid value, or if True is passed for a setting that
            has no default values.

    Examples:
        >>> hypermodel = CapsNetHyperModel((28, 28, 1), 10, routing_iterations=[2, 4], capsule_dim=32)
        >>> hypermodel.build(keras_tuner.HyperParameters()).routing_iterations
        2
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int | Target,
        *,
        name: str | None = None,
        tunable: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(name, tunable)
        options = {"routing_iterations": True, **options}
        # keras-tuner cannot serialize a `Routing` instance, so that is passed directly to `CapsNet`.
        names = [name for name in _SEARCHABLE_SETTINGS if options.get(name) is not None and not callable(options[name])]
        self.space = {name: space.resolve_values(name, options.pop(name)) for name in names}
        self.input_shape, self.num_classes = input_shape, num_classes
        self._task = get_task(getattr(num_classes, "task_name", None))
        space.require_searchable(self.space, self._task)
        self.options = {name: value for name, value in options.items() if value is not None}
        searched_presets = self.space.get("preset", ["compact"])
        if len(searched_presets) == 1:
            self.options["preset"] = self.space.pop("preset", searched_presets)[0]
            default_routing = self.options.get("routing") or presets.get(searched_presets[0]).routing
            self.space = space.drop_unused_iterations(
                space.apply_preset_defaults(self.space, searched_presets[0]), default_routing
            )

    def _choose_settings(self, hp: keras_tuner.HyperParameters) -> dict[str, Any]:
        user_provided = {
            name: hp.get(name) for name in (*_SEARCHABLE_SETTINGS, *space.ARCHITECTURE_FIELDS) if name in hp
        }
        return space.convert_to_settings({**user_provided, **space.choose_values(hp, self.space)})

    def build(self, hp: keras_tuner.HyperParameters) -> Task:
        """Return a compiled model with the hyperparameter values of `hp`."""
        settings = self._choose_settings(hp)
        settings["architecture"] = {**self.options.get("architecture", {}), **settings["architecture"]}
        training = {name: settings.pop(name, None) for name in _TRAINING_SETTINGS}
        options = {**self.options, **settings}
        if isinstance(backbone := options.get("backbone"), keras.Layer):  # each trial starts from the same weights
            options["backbone"] = type(backbone).from_config(backbone.get_config())
            options["backbone"].set_weights(backbone.get_weights())
        model = self._task.capsule_model(self.input_shape, self.num_classes, **options)
        preset = model.get_preset(model.preset)
        preset = dataclasses.replace(
            preset,
            optimizer_name=arguments.validate_choice(
                "optimizer", training["optimizer"] or preset.optimizer_name, OPTIMIZERS
            ),
            weight_decay=preset.weight_decay if training["weight_decay"] is None else training["weight_decay"],
        )
        model.compile(preset.create_optimizer(training["learning_rate"]))
        return model

    def fit(self, hp: keras_tuner.HyperParameters, model: Task, *args: Any, **kwargs: Any) -> Any:
        """Call `model.fit` with the `batch_size` of `hp`, if any. Warn about hyperparameters that are not used."""
        if type(self) is CapsNetHyperModel:
            for name in hp.values.keys() - {*_SEARCHABLE_SETTINGS, *space.ARCHITECTURE_FIELDS}:
                if not name.startswith("tuner/"):
                    warnings.warn(f"CapsNetHyperModel does not use the hyperparameter {name!r}.", stacklevel=2)
        if batch_size := self._choose_settings(hp).get("batch_size"):
            if not (self._task.has_object_labels or hasattr(args[0] if args else kwargs["x"], "__array__")):
                raise keras_tuner.errors.FatalValueError(
                    "Searching batch_size requires array inputs; received a batched dataset."
                )
            kwargs["batch_size"] = batch_size
        return model.fit(*args, **kwargs)


def load_best_model(tuner: keras_tuner.Tuner) -> keras.Model:
    """Load the best model of a keras-tuner search, with the architecture under which it was trained.

    keras-tuner stores only weights, so `tuner.get_best_models()` builds a model from the current preset. That raises
    if the preset has changed since the search. Otherwise the two calls give the same model.

    Args:
        tuner: A tuner that has run a search, or that was created with the `directory` and `project_name` of one.

    Returns:
        The compiled model of the best trial, with the weights of its best epoch.

    Raises:
        UserError: If the search has no trial, or the weights do not fit the model that the hypermodel builds.
    """
    try:
        models = tuner.get_best_models()
    except ArchitectureMismatchError as error:
        with tuner.distribution_strategy.scope() if tuner.distribution_strategy else contextlib.nullcontext():
            return load_model(error.path, like=error.model)
    if not models:
        raise UserError(f"{tuner.project_dir} has no trial. Check `directory` and `project_name`, or call `search`.")
    return models[0]
