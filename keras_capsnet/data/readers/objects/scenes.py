"""A source of templates as a dataset: scenes that a task composes of the photographs."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from keras_capsnet.data.encoded_images import EncodedImages
from keras_capsnet.data.raw_dataset import InputMetadata, RawDataset, RawSplit, create_row_names
from keras_capsnet.schema import Target
from keras_capsnet.tasks import TaskSpec


class _DecodedImages(Sequence):
    def __init__(self, images: EncodedImages, channel_count: int) -> None:
        self._images, self._channel_count = images, channel_count
        images.metadata  # noqa: B018  # reports unreadable files

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> np.ndarray:  # type: ignore[override]
        return self._images.decode_original(index, self._channel_count)


def compose_dataset(
    source: str | Path,
    photographs: dict[str, list[np.ndarray]],
    backgrounds: EncodedImages | None,
    scale: float,
    task: TaskSpec,
) -> tuple[RawDataset, Target]:
    """Return splits of composed frames, which are kept in memory as image files, and their target."""
    channel_count = next(iter(photographs.values()))[0].shape[-1] - 1
    target, composed = task.compose_splits(
        photographs, _DecodedImages(backgrounds, channel_count) if backgrounds else (), scale
    )
    splits = {}
    for split, (frames, labels) in composed.items():
        names = create_row_names(f"{source}:{split}", len(frames))
        files = dict(zip(names, map(_encode_image, frames), strict=True))
        splits[split] = RawSplit(EncodedImages(names, files.__getitem__), labels, names)
    user_backgrounds = f"{len(backgrounds):,} backgrounds and " if backgrounds else ""
    notes = {
        "Labels": f"from {sum(map(len, photographs.values())):,} photographs",
        "Splits": f"composing scenes on {user_backgrounds}synthetic clutter; training composes new ones throughout",
    }
    return RawDataset(splits, list(target.names), InputMetadata("image"), notes=notes), target


def _encode_image(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(content := io.BytesIO(), "PPM")
    return content.getvalue()
