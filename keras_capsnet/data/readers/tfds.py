"""The reader for the image classification datasets of tensorflow-datasets."""

import re
import string
import tempfile
import threading
import urllib.request
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.inference.names import infer_split, is_split_name
from keras_capsnet.data.raw_dataset import InputMetadata, RawDataset, RawSplit, ReadRequest
from keras_capsnet.support import progress
from keras_capsnet.support.errors import UserError

_PROBE_TIMEOUT_SECONDS = 5


def read_tfds_dataset(name: str, request: ReadRequest) -> RawDataset:
    """Read the dataset `name`, downloading it if necessary. Its images stay encoded."""
    try:
        return _read_dataset(name, request)
    except ImportError as error:
        match = re.search(r"No module named '([^'.]+)", str(error))
        raise UserError(
            f"{name!r} needs the package {match[1] if match else error.name}, which tensorflow-datasets does not "
            "install. Install it, and try again."
        ) from error


def _read_dataset(name: str, request: ReadRequest) -> RawDataset:
    data_dir = request.options.data_dir
    builder = _create_builder(name, None if data_dir is None else str(Path(data_dir).expanduser()))
    features = builder.info.features
    image_key, label_key, *_ = builder.info.supervised_keys or ("image", "label")
    image_feature, label_feature = (
        features[key] if isinstance(key, str) and key in features else None for key in (image_key, label_key)
    )
    if not isinstance(image_feature, tfds.features.Image) or not isinstance(label_feature, tfds.features.ClassLabel):
        raise UserError(f"{name!r} is not an image classification dataset: its features are {', '.join(features)}.")
    if not builder.is_prepared():
        _require_network(name, builder)
        try:
            builder.download_and_prepare()
        except (AssertionError, tfds.download.DownloadError) as error:  # AssertionError: a manual download is required
            raise UserError(f"{name!r} could not be prepared: {error}") from error
    spool, splits = _ImageSpool(), {}
    for split in filter(is_split_name, builder.info.splits):
        records = builder.as_dataset(split=split, decoders={image_key: tfds.decode.SkipDecoding()})
        names: list[str] = []
        labels: list[int] = []
        with progress.show_bar(f"Reading {name}", builder.info.splits[split].num_examples) as advance:
            batches = records.map(lambda record: (record[image_key], record[label_key])).batch(256)
            for encoded_images, batch_labels in batches.as_numpy_iterator():
                for encoded in encoded_images:
                    names.append(f"{name} {split}[{len(names)}]")
                    spool.write(names[-1], encoded)
                labels += batch_labels.tolist()
                advance(len(batch_labels))
        if min(labels) >= 0 or not request.labeled:  # some datasets withhold their test labels, and store -1
            images = EncodedImages(np.array(names, object), spool.read)
            splits[str(infer_split(split))] = RawSplit(images, np.array(labels), images.names)
    if not splits:
        raise UserError(f"{name!r} has no labeled train, validation or test split, only {list(builder.info.splits)}.")
    return _drop_unused_classes(splits, label_feature.names, builder)


def _drop_unused_classes(splits: dict[str, RawSplit], class_names: list[str], builder: Any) -> RawDataset:
    """Reindex the labels to the classes that occur: `emnist/letters` declares 37, but uses only indices 1 to 26."""
    class_names = [
        f"{name} ({index})" if name in class_names[:index] else name for index, name in enumerate(class_names)
    ]
    used_indices = np.unique(np.concatenate([np.asarray(split.labels) for split in splits.values()]))
    if builder.name == "emnist" and builder.builder_config.name == "letters":
        class_names = ["", *string.ascii_uppercase, *class_names[27:]]
    splits = {
        name: split._replace(labels=np.searchsorted(used_indices, np.asarray(split.labels)))
        for name, split in splits.items()
    }
    return RawDataset(splits, [class_names[index] for index in used_indices], InputMetadata("image"))


def _create_builder(name: str, data_dir: str | None) -> Any:
    try:
        return tfds.builder(name, data_dir=data_dir)
    except tfds.core.registered.DatasetNotFoundError as error:
        hint = re.search(r"Did you mean: .*", str(error))
        message = f"{name!r} is not a file, a directory or a tensorflow-datasets name. {hint[0] if hint else ''}"
        raise UserError(message.strip()) from None


def _require_network(name: str, builder: Any) -> None:
    """Fail within seconds if the server is unreachable, as the download would retry for minutes."""
    for url in list(builder.url_infos or ())[:1]:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=_PROBE_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError:
            return  # the server responded, so the download can report its own errors
        except OSError as error:
            raise UserError(
                f"{name!r} is not in {builder.data_dir_root}, and there is no network to download it from {url} "
                f"({error}). Connect, or set data_dir to the directory that contains it."
            ) from None


class _ImageSpool:
    """Encoded images in a temporary file with random access, which TFRecord files do not offer."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        self._extents: dict[str, tuple[int, int]] = {}  # offset and size, by name
        weakref.finalize(self, self._file.close)

    def write(self, name: str, encoded: bytes) -> None:
        self._extents[name] = self._file.tell(), self._file.write(encoded)

    def read(self, name: str) -> bytes:
        offset, size = self._extents[name]
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)
