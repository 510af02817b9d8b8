"""The template context of the report's section that explains the predictions for a few examples."""

import dataclasses
from typing import Any

import numpy as np

from keras_capsnet import explain
from keras_capsnet.explain.adapter import ModelAdapter
from keras_capsnet.explain.columns import get_categories
from keras_capsnet.explain.occlusion import normalize_evidence
from keras_capsnet.explain.part_votes import AGREEMENT_THRESHOLD, compute_poses, select_salient_parts
from keras_capsnet.explain.poses import warp_affine
from keras_capsnet.plots.poses import TRANSFORMATION_LABELS
from keras_capsnet.report.charts import Chart, Series
from keras_capsnet.report.previews import convert_to_chart_units, create_input_chart, create_preview
from keras_capsnet.tasks.classification.evaluation.metrics import LabeledPredictions
from keras_capsnet.tasks.classification.evaluation.report.decoder import serialize_decoder
from keras_capsnet.tasks.classification.evaluation.report.performance import Context, format_class_names
from keras_capsnet.tasks.classification.evaluation.report.routing import summarize_iterations

_MAX_EXAMPLES, _MAX_MISTAKES = 6, 2
_ROTATION_DEGREES = range(-180, 181, 15)  # the values of the rotation slider


def select_examples(predictions: LabeledPredictions, ranked_mistakes: np.ndarray) -> np.ndarray:
    """Return the indices of random examples of distinct classes, followed by the most severe misclassifications."""
    shuffled = np.random.default_rng(0).permutation(len(predictions.y_true))
    first_per_class = shuffled[np.sort(np.unique(predictions.y_true.argmax(axis=1)[shuffled], return_index=True)[1])]
    sampled = list(dict.fromkeys([*first_per_class, *shuffled[:_MAX_EXAMPLES]]))[:_MAX_EXAMPLES]
    return np.array(list(dict.fromkeys([*sampled, *ranked_mistakes[:_MAX_MISTAKES]])))


def build_explanations_context(adapter: ModelAdapter, x: np.ndarray, predictions: LabeledPredictions) -> Context:
    trace, maps = explain.routing_trace(adapter, x), explain.evidence(adapter, x)
    top_classes = trace.lengths[-1].argmax(axis=1)
    attributions = list(map(normalize_evidence, maps, trace.lengths[-1].max(axis=1), strict=True))
    examples: list[Context] = [
        {
            "id": f"example{index}",
            "label": format_class_names(adapter, predictions.y_true[index]),
            "prediction": format_class_names(adapter, predictions.y_pred[index]),
            "top_class": adapter.class_names[top_class],
            "preview": create_preview(adapter.schema, example),
            "attribution": create_preview(adapter.schema, example, attribution),
            "iterations": summarize_iterations(
                adapter, trace, index, predictions.y_true[index], predictions.y_pred[index]
            ),
            "rotations": _compute_rotation_frames(adapter, example, top_class) if adapter.has_pose else None,
        }
        for index, (example, attribution, top_class) in enumerate(zip(x, attributions, top_classes, strict=True))
    ]
    capsules = trace.parents[-1, np.arange(len(x)), top_classes]
    decoder = serialize_decoder(adapter, top_classes) if adapter.has_standalone_decoder else None
    decoder_chart = None
    if decoder and len(adapter.schema.grid) < 2:
        decoder_chart, decoder["axes"] = _create_decoder_chart(adapter)
        for context, example in zip(examples, x, strict=True):
            series = create_input_chart(adapter.schema, example).series
            context["original_chart"] = dataclasses.replace(decoder_chart, series=series)
    return {
        "examples": examples,
        "faithfulness": explain.faithfulness(adapter, x, maps),
        "decoder_chart": decoder_chart,
        "script_data": {
            "classIndices": top_classes.tolist(),
            "capsules": capsules.astype(float).round(5).tolist(),
            "decoder": decoder,
        },
    }


def _compute_rotation_frames(adapter: ModelAdapter, example: np.ndarray, class_index: int) -> list[Context]:
    """Return the pose of the class, and the votes of its salient parts, for each of `_ROTATION_DEGREES`."""
    batch = example[None].astype("float32")
    x = np.concatenate([warp_affine(batch, rotation=degrees) for degrees in _ROTATION_DEGREES])
    poses = compute_poses(adapter, x, np.full(len(x), class_index))
    return [
        {
            "rotation": degrees,
            "length": poses.scores[index],
            "angle": round(float(poses.angles[index]), 2),
            "angle_text": poses.format_angle(index),
            "has_angle_error": not np.isnan(poses.angle_errors[index]),
            "x": round(float(poses.centers[index, 0]), 2),
            "y": round(float(poses.centers[index, 1]), 2),
            "parts": [
                (
                    *poses.parts.positions[child].round(1),
                    *poses.parts.predicted_centers[index, child].round(1),
                    poses.parts.agreements[index, child] > AGREEMENT_THRESHOLD,
                )
                for child in select_salient_parts(adapter.schema, poses.parts, index, x[index])
            ],
        }
        for index, degrees in enumerate(_ROTATION_DEGREES)
    ]


def _create_decoder_chart(adapter: ModelAdapter) -> tuple[Chart, dict[str, Any]]:
    """Return the chart for a decoded signal or table row, and the SVG coordinates of the decoder's outputs 0 and 1."""
    schema = adapter.schema
    bounds = [
        np.asarray(adapter.decoder_scaling.denormalize(np.full(schema.shape, value, "float32"))) for value in (0, 1)
    ]
    hidden_indices = list(get_categories(schema))
    chart_bounds = (np.delete(convert_to_chart_units(schema, bound), hidden_indices, axis=0) for bound in bounds)
    low, high = (float(np.median(values)) if values.size else 0.0 for values in chart_bounds)
    chart = create_input_chart(schema.replace(padded=False), bounds[0], include_y=(low, high))
    return chart, {
        "x": chart.scale_x(chart.series[0].x[[0, -1]]).tolist(),
        "y": chart.scale_y(np.array([low, high])).tolist(),
        "baseline": float(chart.scale_y(0)) if chart.style == "bars" else None,
        "hiddenIndices": hidden_indices,  # a category has no bar
    }


def create_equivariance_charts(adapter: ModelAdapter, x: np.ndarray) -> list[Chart]:
    """Return a chart of the median length of the predicted class's capsule for each transformation of `x`."""
    return [
        Chart.from_series(
            TRANSFORMATION_LABELS[name], "Length", [Series("", amounts, np.median(lengths, axis=1))], "dots", (0, 1)
        )
        for name, (amounts, lengths, _) in explain.equivariance(adapter, x).items()
    ]
