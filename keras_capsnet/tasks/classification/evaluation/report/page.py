"""The template context of a classifier's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_capsnet import explain
from keras_capsnet.evaluation import scoring
from keras_capsnet.explain.adapter import ModelAdapter, adapt_model
from keras_capsnet.explain.misclassifications import rank_misclassifications
from keras_capsnet.plots.scores import MAX_DISPLAYED_CLASSES
from keras_capsnet.report.charts import create_history_charts
from keras_capsnet.report.page import render_page
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.tasks.classification.evaluation.report import explanations, performance
from keras_capsnet.tasks.classification.evaluation.report.calibration import build_calibration_context

_MAX_HEALTH_INPUTS, _MAX_EQUIVARIANCE_INPUTS = 256, 16


def render_report(
    model: keras.Model,
    x: Any,
    y: Any,
    history: Mapping[str, Sequence[float]] | None,
    about: str,
    summary: dict[str, Any] | None,
) -> str:
    adapter = adapt_model(model, x)
    algorithm, target = adapter.require_routing_layer().routing, adapter.target
    inputs = x if isinstance(x, ScoredInputs) else _score_array(adapter, adapter.validate_inputs(x))
    adapter.should_check_scale = False  # the examples selected below are outliers, which the check could reject
    y = adapter.validate_labels(y, len(inputs))
    results = scoring.create_results(target, y, inputs.outputs)
    predictions, metrics = results.predictions, summary or results.summarize(np.arange(len(y)))  # type: ignore[attr-defined]
    ranked_mistakes = rank_misclassifications(adapter, inputs.outputs["scores"], predictions.y_true.astype("float32"))
    explained_indices = explanations.select_examples(predictions, ranked_mistakes)
    sample = inputs.read_sample(adapter.schema, _MAX_HEALTH_INPUTS)
    calibration, equivariance_charts = None, []
    if "familiarity" in inputs.outputs:
        calibration = build_calibration_context(adapter, inputs, predictions)
    if adapter.supports_warping:
        equivariance_charts = explanations.create_equivariance_charts(adapter, sample[:_MAX_EQUIVARIANCE_INPUTS])
    return render_page(
        str(__package__),
        max_displayed_classes=MAX_DISPLAYED_CLASSES,
        schema=adapter.schema,
        target=target,
        preset=adapter.preset,
        adapter=adapter,
        parameter_count=model.count_params(),
        algorithm=algorithm,
        about=about,
        sample_size=len(inputs),
        metrics=metrics,
        classes=sorted(metrics["classes"].items(), key=lambda item: (item[1]["recall"] is None, item[1]["recall"])),
        confusion=performance.build_confusion_context(metrics),
        mistakes=performance.build_mistakes_context(adapter, inputs, predictions, ranked_mistakes),
        calibration=calibration,
        explanations=explanations.build_explanations_context(
            adapter, inputs.read(explained_indices), predictions.take(explained_indices)
        ),
        health=explain.routing_health(adapter, sample),
        health_sample_size=len(sample),
        equivariance_charts=equivariance_charts,
        history_charts=[] if history is None else create_history_charts(history, "accuracy", "Accuracy"),
    )


def _score_array(adapter: ModelAdapter, x: np.ndarray) -> ScoredInputs:
    if adapter.classifier is None:
        return ScoredInputs({"scores": adapter.predict_scores(x)}, x.__getitem__)
    return ScoredInputs(scoring.predict_outputs(adapter.classifier, x, is_validated=True), x.__getitem__)
