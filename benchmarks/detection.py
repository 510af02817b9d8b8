"""Time a ten-class detector against OpenCV's template matching, and on frames of up to 12 megapixels.

It needs `opencv-python-headless`, and the run `templates-capsules-0` and the data of training/detection.py.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf
from template_matching import TemplateMatcher

import keras_capsnet as kc
from keras_capsnet.evaluation import scoring
from keras_capsnet.tasks.detection import objects

sys.path.append(str(Path(__file__).parent.parent / "training"))
import cutout_scenes

FIRST_SEED = 10_000
MOSAICS = (2, 4, 6.25)  # frames along each side; the last has 4000 × 3000 pixels


def render_frames(data, count):
    sources = cutout_scenes.load_templates(data, "test"), cutout_scenes.list_backgrounds(data, "test")
    frames, labels = zip(
        *(cutout_scenes.render_frame(FIRST_SEED + index, *sources) for index in range(count)), strict=True
    )
    return frames, objects.encode_labels(labels)


def compare_with_opencv(model, options):
    """Alternate the candidates frame by frame, after one frame that fills their caches."""
    frames, labels = render_frames(options.data, options.frames)
    matcher = TemplateMatcher(cutout_scenes.load_templates(options.data, "test").values(), cutout_scenes.SCALE_RANGE)
    with tempfile.TemporaryDirectory() as directory:
        served = tf.saved_model.load(kc.export_saved_model(model, directory))
    names = sorted(objects.DETECTION_COLUMNS, key=objects.DETECTION_COLUMNS.get)

    def to_rows(outputs):
        rows = np.stack([np.ravel(outputs[name]) for name in names], axis=1)
        return objects.remove_padding(rows)

    candidates = {
        "OpenCV": matcher.detect,
        "SavedModel": lambda frame: to_rows(served.signatures["serving_default"](inputs=frame[None].astype("float32"))),
        "detect": lambda frame: to_rows(model.detect([frame])[0]),
    }
    seconds, detections = {name: [] for name in candidates}, {name: [] for name in candidates}
    for function in candidates.values():
        function(frames[0])
    for frame in frames:
        for name, function in candidates.items():
            start_time = time.perf_counter()
            detections[name].append(function(frame))
            seconds[name].append(time.perf_counter() - start_time)
    for name in candidates:
        results = scoring.create_results(model.target, labels, {"objects": objects.stack_objects(detections[name])})
        ratio = np.median(np.divide(seconds["OpenCV"], seconds[name]))
        print(f"{name}: {1000 * np.median(seconds[name]):.0f} ms, {ratio:.1f}×", results.compute_run_metrics())


def measure_mosaic(options, count):
    """Return the pixels, the objects, the seconds and the added peak megabytes of `detect` on a mosaic of frames."""
    model, [frame] = kc.load_model(options.model), render_frames(options.data, 1)[0]
    model.detect([frame[:8, :8]])
    mosaic = np.tile(frame, (7, 7, 1))[: int(480 * count), : int(640 * count)].copy()
    baseline, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for _ in range(2):
        start_time = time.perf_counter()
        [result] = model.detect([mosaic])
        seconds.append(time.perf_counter() - start_time)
    return (
        mosaic.size // 3,
        len(result["x"]),
        min(seconds),
        (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline) / 1000,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the run's model.keras")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--frames", type=int, default=3)
    options = parser.parse_args()
    compare_with_opencv(kc.load_model(options.model), options)
    for count in MOSAICS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(
                "{:,} pixels, {} objects: {:.2f} s, {:.0f} MB".format(
                    *pool.submit(measure_mosaic, options, count).result()
                )
            )
