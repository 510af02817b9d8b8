"""Classify image files through TF Serving: python client.py http://localhost:8501/v1/models/mnist IMAGE..."""

import base64
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

BATCH_SIZE = 32  # a server with batching enabled rejects a request larger than its max_batch_size


def request_predictions(url, paths):
    """Send the files to the signature `predict_bytes`, and return one prediction per file."""
    instances = [{"b64": base64.b64encode(Path(path).read_bytes()).decode()} for path in paths]
    body = json.dumps({"signature_name": "predict_bytes", "instances": instances}).encode()
    try:
        with urllib.request.urlopen(f"{url}:predict", body) as response:
            return json.load(response)["predictions"]
    except urllib.error.HTTPError as error:
        sys.exit(f"The server rejected the files from {paths[0]} to {paths[-1]}: {error.read().decode().strip()}")
    except urllib.error.URLError as error:
        sys.exit(f"Could not connect to {url}: {error.reason}")


def get_predicted_classes(prediction):
    """Return (label, score) for each predicted class. An invalid or out-of-distribution image has none."""
    if not (prediction.get("valid", True) and prediction.get("known", True)):
        return []
    if "label" in prediction:
        return [(prediction["label"], max(prediction["scores"]))]
    pairs = zip(prediction["labels"], prediction["scores"], strict=True)
    return [pair for pair, is_present in zip(pairs, prediction["present"], strict=True) if is_present]


if __name__ == "__main__":
    url, *paths = sys.argv[1:]
    for start in range(0, len(paths), BATCH_SIZE):
        batch_paths = paths[start : start + BATCH_SIZE]
        for path, prediction in zip(batch_paths, request_predictions(url, batch_paths), strict=True):
            pairs = get_predicted_classes(prediction)
            labels, scores = ";".join(label for label, _ in pairs), ";".join(f"{score:.3f}" for _, score in pairs)
            print(path, labels, scores, sep="\t")
