"""The template context of a regressor's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_capsnet.evaluation import scoring
from keras_capsnet.evaluation.significance import CONFIDENCE
from keras_capsnet.report.charts import create_history_charts
from keras_capsnet.report.page import render_page
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.regression.evaluation.report import examples, performance
from keras_capsnet.tasks.regression.evaluation.report.formatting import format_metric, format_r2
from keras_capsnet.tasks.regression.evaluation.results import RegressionResults
from keras_capsnet.tasks.regression.regressor import SERVED_COVERAGE, Regressor

_MAX_CHARTED_TARGETS, _MAX_VISIBLE_ROWS, _MAX_ROWS = 6, 10, 100


def render_report(
    model: Regressor,
    x: Any,
    y: Any,
    history: Mapping[str, Sequence[float]] | None,
    about: str,
    summary: dict[str, Any] | None,
) -> str:
    """Return the HTML of the report on a `CapsRegressor`. The arguments are those of `TaskSpec.render_report`."""
    if "capsules" not in model.output:
        raise UserError(
            f"A report requires a CapsRegressor; model {model.name!r} is a {type(model).__name__}, which has no "
            "capsules. Use model.evaluate(x, y) for its metrics."
        )
    validator, (x, y) = model.create_validator(), model.prepare_labels(x, y)
    inputs = x if isinstance(x, ScoredInputs) else _score_array(model, validator.validate_inputs(x))
    y = model.target.canonicalize(validator.validate_labels(y, len(inputs)))
    results = RegressionResults(model.target, y, inputs.outputs)
    metrics = summary or results.summarize(np.arange(len(y)))
    targets = performance.list_targets(model.target, metrics)
    ranked_targets = sorted(targets, key=lambda target: (target["r2"] is None, target["r2"]))
    return render_page(
        str(__package__),
        model.get_layer("capsules").routing,
        schema=model.reads,
        target=model.target,
        preset=model.preset,
        parameter_count=model.count_params(),
        about=about,
        sample_size=len(inputs),
        format_metric=format_metric,
        format_r2=format_r2,
        confidence=CONFIDENCE,
        nominal_coverage=f"{SERVED_COVERAGE:.0%}",
        max_visible_rows=_MAX_VISIBLE_ROWS,
        max_rows=_MAX_ROWS,
        metrics=metrics,
        targets=ranked_targets,
        residuals=[
            performance.build_residuals_context(results, target) for target in ranked_targets[:_MAX_CHARTED_TARGETS]
        ],
        intervals=performance.build_intervals_context(model.calibration, metrics, targets),
        largest_errors=examples.build_errors_context(model.reads, inputs, results, targets),
        # The indices of a sample identify nothing in the dataset.
        show_names=len(inputs) == metrics["examples"],
        history_charts=[] if history is None else create_history_charts(history, "mae", "MAE"),
    )


def _score_array(model: Regressor, x: np.ndarray) -> ScoredInputs:
    return ScoredInputs(scoring.predict_outputs(model, x, is_validated=True), x.__getitem__)
