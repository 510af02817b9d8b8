"""Writing a report: the page that all tasks share, around the sections of one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import keras

from keras_capsnet import __version__, routing
from keras_capsnet.report import charts
from keras_capsnet.support import outputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import Task, get_task


def write_report(
    model: keras.Model,
    x: Any,
    y: Any,
    path: str | Path,
    history: Mapping[str, Sequence[float]] | None = None,
    about: str = "",
    report: dict[str, Any] | None = None,
) -> Path:
    """Write a self-contained HTML report on a model. The file embeds up to about twenty of the inputs.

    Args:
        model: A `CapsNet`, a `CapsRegressor`, a `CapsDetector`, or a model whose class capsules come from
            `RoutedCapsules` or `TurningCapsules`.
        x: A batch of inputs, of shape (N, *input_shape). All are ranked for the errors and anomalies that it shows.
            A detector also takes a list of frames, or a split of `data.load` with `y=None`.
        y: Their labels, as `fit` takes them.
        path: The output file.
        history: The training curves to show, as `fit(...).history`. Defaults to none.
        about: A description of the data, for the report's header. Defaults to none.
        report: The metrics that the `evaluate` command reports for the full dataset, if `x` is a sample of it. Defaults
            to the metrics of `x` and `y`.

    Returns:
        `path`, as a `Path`.

    Raises:
        UserError: If the model has no such routing layer or has named inputs, or `x` or `y` does not fit it.
    """
    if isinstance(model, Task) and isinstance(model.input, dict):
        raise UserError(
            f"A report requires a model with one unnamed input; model {model.name!r} has the named inputs "
            f"{list(model.input)}. Use model.evaluate(x, y) for its metrics."
        )
    task = get_task(model.target.task_name if isinstance(model, Task) else None)
    html = task.render_report(model, x, y, history, about, report)
    outputs.write_text(Path(path), html)
    return Path(path)


def render_page(package: str, algorithm: routing.Routing, **context: Any) -> str:
    """Render `report.html`, which extends `page.html`, from the directory `templates` of a task's `package`.

    Args:
        package: The name of that package.
        algorithm: The model's routing.
        **context: The template's variables. `page.html` needs `schema`, `target`, `preset`, `parameter_count`, `about`
            and `sample_size`, the number of ranked examples.
    """
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (package, str(__package__))]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _format_percent, "thousands": "{:,}".format}
    routing_name = next((name for name, cls in routing.ALL_ALGORITHMS.items() if type(algorithm) is cls), "custom")
    environment.globals |= {"charts": charts, "version": __version__, "routing_name": routing_name}
    return environment.get_template("report.html").render(**context)


def _format_percent(fraction: float | None) -> str:
    """Use a second decimal where one decimal would round an imperfect result to 100%."""
    if fraction is None:
        return "none"
    return f"{min(fraction, 0.9999):.2%}" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"
