"""A split dataset: its metadata, and the `Data` that `load` returns."""

import json
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keras_capsnet.data.batching import choose_batch_size
from keras_capsnet.data.examples import Examples
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.splits import HoldoutMasks, encode_masks
from keras_capsnet.data.synthetic.variants import get_variant
from keras_capsnet.migrations import FORMAT
from keras_capsnet.preprocessing.augmentation import Augmentation
from keras_capsnet.schema import InputSchema, Target, get_primary_schema, get_shapes
from keras_capsnet.tasks.seen_examples import SeenExamples


@dataclass(frozen=True, eq=False)
class DatasetMetadata:
    """Everything that is determined about a dataset before any image is decoded.

    Attributes:
        reads: The input schema, or that of each named input, which a model accepts instead of a shape.
        target: The target, which a model accepts instead of its number of classes or outputs.
        fingerprint: A hash of the source's content.
        group_fingerprint: A hash of the assignment of examples to groups.
        held_out: The masks of the examples that were held out from the source's training split.
        sizes: The number of source examples in each split.
        options: The reader options, including the inferred ones.
        task: The option `task`: the name of a task or of a generated variant, or None.
        seed: The seed of the splits and of shuffling.
        group_columns: The group columns of a table.
        has_few_possible_rows: Whether equal rows are a coincidence, and so not duplicates.
    """

    reads: Any
    target: Target
    fingerprint: str
    group_fingerprint: str
    held_out: HoldoutMasks
    sizes: dict[str, int]
    options: ReaderOptions
    task: str | None
    seed: int
    group_columns: list[str]
    has_few_possible_rows: bool

    @property
    def input_shape(self) -> Any:
        """The shape of one input, without the batch axis, or a dict with that of each named input."""
        return get_shapes(self.reads)

    @property
    def primary_schema(self) -> InputSchema:
        """The schema of the only input, or that of the files beside a table's columns."""
        return get_primary_schema(self.reads)

    @property
    def value_range(self) -> tuple[float, float] | None:
        """The range of the input values, or None if each column or input has its own scale."""
        return getattr(self.reads, "value_range", None)

    @property
    def class_names(self) -> tuple[str, ...]:
        """The class names, ordered by class index."""
        return self.target.names

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        return self.target.size

    @property
    def multi_label(self) -> bool:
        """Whether an example can have several labels."""
        return self.target.get_reader_options().get("multi_label", False)

    @property
    def is_generated(self) -> bool:
        """Whether `task` names a variant that generates its examples from the source's."""
        return get_variant(self.task) is not None

    @property
    def default_batch_size(self) -> int:
        """From 16 to 128 depending on the number of training examples, and smaller for large inputs."""
        return choose_batch_size(self.input_shape, min(max(self.sizes["train"] // 32, 16), 128))

    @property
    def origin(self) -> str:
        """The provenance, as JSON, that a trained model stores so that evaluation can find its held-out examples."""
        options = {name: value for name, value in self.options.get_set_options().items() if name != "data_dir"}
        return json.dumps(
            {
                "format": FORMAT,
                "fingerprint": self.fingerprint,
                "options": options,
                "task": self.task,
                "seed": self.seed,
                "group_columns": self.group_columns,
                "short_side": self.primary_schema.short_side,
                "held_out": encode_masks(self.held_out),
            }
        )


@dataclass(frozen=True, eq=False)
class Data(DatasetMetadata):
    """A dataset with train, validation and test splits, as returned by `load`.

    `CapsNet(data.reads, data.target)`, or `CapsRegressor` likewise, builds a model for it. It also has the properties
    `input_shape` and `value_range`, and for classification `num_classes`, `class_names` and `multi_label`.

    Attributes:
        reads: The input schema: modality, shape, scaling, column names and padding.
        target: The classes, or the names of the numbers to predict.
        examples: The unbatched `Examples` of each split, by split name.
        summary: A description of what was read, as the `inspect` command prints it.
        batch_size: The batch size of `train`, `validation` and `test`.
        augmentation: The augmentation that `train` applies, or None.
    """

    examples: dict[str, Examples]
    summary: str
    batch_size: int
    augmentation: Augmentation | None = None

    @property
    def train(self) -> tf.data.Dataset:
        """Augmented batches of (inputs, labels), reshuffled in each epoch."""
        return self._create_dataset(
            "train", seed=self.seed, augmentation=self.augmentation, num_classes=self.target.size
        )

    @property
    def validation(self) -> tf.data.Dataset | None:
        """Batches of (inputs, labels) in a fixed order, or None if there is no validation split."""
        return self._create_dataset("validation") if "validation" in self.examples else None

    @property
    def test(self) -> tf.data.Dataset | None:
        """Batches of (inputs, labels) in a fixed order, or None if there is no test split."""
        return self._create_dataset("test") if "test" in self.examples else None

    @property
    def seen_examples(self) -> SeenExamples:
        """The hashes of the training and validation examples. Generated examples never recur, so they have none."""
        splits = () if self.is_generated else self.examples.keys() - {"test"}
        return SeenExamples().add(
            **{split: self.examples[split].identities[:, int(self.has_few_possible_rows) :] for split in splits}
        )

    def _create_dataset(self, split: str, **options: Any) -> tf.data.Dataset:
        dataset = self.examples[split].to_dataset(self.batch_size, **options)
        setattr(dataset, self.target.names_argument, list(self.target.names))
        dataset.target = self.target
        dataset.hash_identities = lambda: self.examples[split].identities
        return dataset
