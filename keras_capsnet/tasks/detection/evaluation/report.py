"""The template context of a detector's report."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from keras_capsnet import routing
from keras_capsnet.evaluation.significance import CONFIDENCE
from keras_capsnet.report.charts import Chart, Series, create_histogram, create_history_charts
from keras_capsnet.report.page import render_page
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.detection import drawing, fitting
from keras_capsnet.tasks.detection.batches import AnnotatedFrames
from keras_capsnet.tasks.detection.detector import Detector
from keras_capsnet.tasks.detection.evaluation.matching import FALSE_POSITIVE, MATCHED, MISSED
from keras_capsnet.tasks.detection.evaluation.results import DetectionResults
from keras_capsnet.tasks.detection.evaluation.weighted_metrics import ERROR_NAMES
from keras_capsnet.tasks.detection.models import CapsDetector

_FRAME_COUNT, _OBJECT_COUNT, _FRAME_SIZE, _CROP_SIZE = 4, 6, 640, 192
_HISTOGRAM_QUANTILE = 0.95

type Context = dict[str, Any]


def render_report(
    model: Detector,
    x: Any,
    y: Any,
    history: Mapping[str, Sequence[float]] | None,
    about: str,
    summary: dict[str, Any] | None,
) -> str:
    """Return the HTML of the report on a `CapsDetector`. The arguments are those of `TaskSpec.render_report`."""
    if not isinstance(model, CapsDetector):
        raise UserError(
            f"A report requires a CapsDetector; model {model.name!r} is a {type(model).__name__}, which has no "
            "capsules. Use model.evaluate(x, y) for its metrics."
        )
    inputs, labels = (x, y) if isinstance(x, ScoredInputs) else _score_frames(model, AnnotatedFrames.from_data(x, y))
    results = DetectionResults(model.target, labels, inputs.outputs)
    metrics, matches = summary or results.summarize(np.arange(len(labels))), results.matches
    frames = _rank_frames(matches, len(labels))
    worst = frames.head(min(_FRAME_COUNT, (len(frames) + 1) // 2))
    typical = frames.iloc[max((len(frames) - _FRAME_COUNT) // 2, len(worst)) :].head(_FRAME_COUNT)
    least_complete = matches[matches["outcome"] == MATCHED].nsmallest(_OBJECT_COUNT, "completeness")
    curve = results.compute_curve()
    return render_page(
        str(__package__),
        routing.get(model.get_preset(model.preset).routing),
        schema=model.reads,
        target=model.target,
        preset=model.preset,
        parameter_count=model.count_params(),
        about=about,
        sample_size=len(inputs),
        confidence=CONFIDENCE,
        score_threshold=model.object_decoder.score_threshold,
        metrics=metrics,
        classes=sorted(
            metrics["classes"].items(), key=lambda item: (not item[1]["objects"], item[1]["average_precision"])
        ),
        curve=Chart("Recall", "Precision", (0, 1), (0, 1), [Series("", *curve)]) if len(curve[0]) else None,
        histograms=[_create_error_histogram(matches[name].dropna()) for name in ERROR_NAMES if matches[name].count()],
        history_charts=[]
        if history is None
        else create_history_charts(history, "average_precision", "Average precision"),
        worst_frames=[_describe_frame(model, inputs, labels, row) for row in worst.itertuples()],
        typical_frames=[_describe_frame(model, inputs, labels, row) for row in typical.itertuples()],
        least_complete=[_describe_object(model, inputs, row) for row in least_complete.itertuples()],
    )


def _score_frames(model: Detector, frames: AnnotatedFrames) -> tuple[ScoredInputs, np.ndarray]:
    def read_frames(indices: np.ndarray) -> np.ndarray:
        return np.stack([model.validate_frame(frames.read_frame(index)) for index in indices])

    labels = fitting.convert_labels(model, frames)
    outputs = model.predict_frames(read_frames(np.array([index]))[0] for index in range(len(frames)))
    return ScoredInputs(outputs, read_frames), labels


def _rank_frames(matches: pd.DataFrame, frame_count: int) -> pd.DataFrame:
    """Return the counts of each frame's mistakes, by their descending sum and then by the largest errors."""
    counts = {outcome: matches["outcome"] == outcome for outcome in (MATCHED, MISSED, FALSE_POSITIVE)}
    frames = pd.DataFrame({**counts, "flipped": matches["angle_error"] > 90}).groupby(matches["frame"]).sum()
    frames = frames.reindex(range(frame_count), fill_value=0)
    frames["mistakes"] = frames.drop(columns=MATCHED).sum(axis=1)
    frames = frames.join(matches.groupby("frame")[list(ERROR_NAMES)].max())
    return frames.sort_values(["mistakes", *ERROR_NAMES], ascending=False, kind="stable")


def _create_error_histogram(errors: pd.Series) -> Context:
    """Leave out the largest errors, which would otherwise put all others into one bin."""
    limit, title = errors.quantile(_HISTOGRAM_QUANTILE, "higher"), DetectionResults.metric_titles[str(errors.name)]
    return {
        "chart": create_histogram(errors[errors <= limit].to_numpy(), title, "Objects"),
        "outlier_count": int((errors > limit).sum()),
        "max": errors.max(),
    }


def _detect_objects(model: Detector, inputs: ScoredInputs, index: int) -> tuple[Image.Image, dict[str, np.ndarray]]:
    """Return a frame and its detections. It is scored again, because `inputs` keeps no maps of missing parts."""
    frame = inputs.read(np.array([index]))[0]
    return drawing.convert_to_image(frame, model.reads), model.detect_frame(model.validate_frame(frame, False))


def _describe_frame(model: Detector, inputs: ScoredInputs, labels: np.ndarray, row: Any) -> Context:
    image, detections = _detect_objects(model, inputs, row.Index)
    image, scale = drawing.resize_image(image, _FRAME_SIZE)
    image = drawing.draw_objects(image, drawing.convert_labels_to_columns(labels[row.Index]), model.target, scale, True)
    del detections["missing_parts"]  # which would hide the labels
    image = drawing.draw_objects(image, detections, model.target, scale)
    return {"name": inputs.get_name(row.Index), "data_url": _encode_data_url(image), "counts": row}


def _describe_object(model: Detector, inputs: ScoredInputs, row: Any) -> Context:
    """Return the crop around a detection, beside the same crop with its missing parts."""
    image, detections = _detect_objects(model, inputs, row.frame)
    index = np.argmin(np.hypot(detections["x"] - row.x, detections["y"] - row.y) + abs(detections["score"] - row.score))
    radius = max(round(1.5 * row.length * np.abs(model.target.get_geometry()[1][row.class_id]).max()), 1)
    left, top = round(row.x) - radius, round(row.y) - radius
    crop, scale = drawing.resize_image(image.crop((left, top, left + 2 * radius, top + 2 * radius)), _CROP_SIZE)
    detection = {name: values[[index]] for name, values in detections.items()} | {
        "x": [row.x - left],
        "y": [row.y - top],
    }
    return {
        "name": inputs.get_name(row.frame),
        "label": model.class_names[row.class_id],
        "data_urls": list(map(_encode_data_url, (crop, drawing.draw_objects(crop, detection, model.target, scale)))),
        "detection": row,
    }


def _encode_data_url(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=88, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
