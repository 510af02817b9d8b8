"""Hashes of the examples that a model was trained or validated on, so that they are never scored as a test."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import keras
import numpy as np

_CHUNK_VALUES = 2**22
_STORE_PREFIX = "seen_"


def _hash_items(items: Iterable[Any]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), "<u8")


def hash_inputs(inputs: Any) -> np.ndarray:
    """Return (N,) 64-bit hashes of `inputs` (N, ...). Equal float32 values give equal hashes, whatever the dtype."""
    if isinstance(inputs, dict):
        return _hash_items(np.stack([hash_inputs(inputs[name]) for name in sorted(inputs)], axis=1))
    step = max(_CHUNK_VALUES // max(inputs[:1].size, 1), 1)
    chunks = (inputs[start : start + step].astype("<f4", order="C") for start in range(0, len(inputs), step))
    return _hash_items(row for chunk in chunks for row in np.add(chunk, 0, out=chunk))  # adding 0 turns -0.0 into 0.0


def hash_strings(strings: np.ndarray) -> np.ndarray:
    """Return (N,) 64-bit hashes of an array of strings with few distinct values."""
    distinct = list(set(strings.tolist()))
    hashes = dict(zip(distinct, _hash_items(name.encode(errors="surrogatepass") for name in distinct), strict=True))
    return np.fromiter(map(hashes.get, strings.tolist()), "<u8", len(strings))


def hash_identities(content_hashes: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Return (N, 1 + k): each example's content hash, and a hash for each of its `groups` (N, k).

    An empty group value identifies nothing, so it repeats the content hash.
    """
    columns = [content_hashes]
    for index, column in enumerate(() if groups is None else groups.astype(str).T):
        values, inverse = np.unique(column, return_inverse=True)
        hashes = _hash_items(f"group {index}: {value}".encode(errors="surrogatepass") for value in values)
        columns.append(np.where(column == "", content_hashes, hashes[inverse]))
    return np.stack(columns, axis=1)


@dataclass(frozen=True, eq=False)
class SeenExamples:
    """Sorted hashes of the content and the groups of examples. The examples cannot be reconstructed from them."""

    train: np.ndarray = field(default_factory=lambda: np.zeros(0, "<u8"))
    validation: np.ndarray = field(default_factory=lambda: np.zeros(0, "<u8"))

    def __bool__(self) -> bool:
        return bool(self.train.size or self.validation.size)

    def add(self, **hashes_by_split: np.ndarray) -> Self:
        """Return a copy that also holds these hashes, passed as `train=` or `validation=`."""
        added = {split: np.union1d(getattr(self, split), hashes) for split, hashes in hashes_by_split.items()}
        return type(self)(**{**vars(self), **added})

    def find(self, identities: np.ndarray, splits: Iterable[str] = ("train", "validation")) -> np.ndarray:
        """Return a mask (N,) of the `identities` (N, 1 + k) whose content or group is in any of `splits`."""
        return np.isin(identities, np.concatenate([getattr(self, split) for split in splits])).any(axis=1)

    def save(self, store: Any) -> None:
        for split, hashes in vars(self).items():
            if hashes.size:
                store[_STORE_PREFIX + split] = hashes

    @classmethod
    def load(cls, store: Any) -> Self:
        keys = [key for key in list(store.keys()) if key.startswith(_STORE_PREFIX)]
        return cls(**{key.removeprefix(_STORE_PREFIX): np.asarray(store[key], "<u8") for key in keys})


class SeenExamplesRecorder(keras.callbacks.Callback):
    """Adds the inputs of a `fit` to `model.seen_examples`. Of a stream, it records the first epoch."""

    def __init__(self) -> None:
        super().__init__()
        self._pending: dict[str, list[np.ndarray]] | None = {"train": [], "validation": []}

    def record(self, split: str, inputs: Any) -> None:
        if (pending := self._pending) is not None:
            pending[split].append(hash_inputs(inputs))

    def flush(self, model: Any) -> None:
        pending, self._pending = self._pending or {}, None
        hashes = {split: np.concatenate(batches) for split, batches in pending.items() if batches}
        model.seen_examples = model.seen_examples.add(**hashes)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.flush(self.model)
