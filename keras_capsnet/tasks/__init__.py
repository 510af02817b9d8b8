"""The base `Task` model, and one subpackage for each task. Other packages use a task only through its `TaskSpec`."""

from keras_capsnet.support import arguments
from keras_capsnet.tasks.classification.spec import ClassificationSpec
from keras_capsnet.tasks.detection.spec import DetectionSpec
from keras_capsnet.tasks.regression.spec import RegressionSpec
from keras_capsnet.tasks.spec import TaskSpec
from keras_capsnet.tasks.task import Task

__all__ = ["TASKS", "Task", "TaskSpec", "get_task"]

TASKS: dict[str, TaskSpec] = {spec.name: spec for spec in (ClassificationSpec(), RegressionSpec(), DetectionSpec())}


def get_task(name: str | None) -> TaskSpec:
    """Return the task `name`, by default classification."""
    return TASKS[arguments.validate_choice("task", "classification" if name is None else name, TASKS)]
