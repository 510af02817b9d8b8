"""`load` and its stages: read a `Source`, infer its `DatasetMetadata`, and decode the examples into `Data`."""

import dataclasses
from pathlib import Path
from typing import Any

from keras_capsnet.data import sources, splits
from keras_capsnet.data.dataset import Data, DatasetMetadata
from keras_capsnet.data.examples import Examples
from keras_capsnet.data.frames import FrameExamples
from keras_capsnet.data.inference.schema import infer_input_schema
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.readers.dispatch import MNIST_SAMPLE
from keras_capsnet.data.sources import Source
from keras_capsnet.data.summary import format_summary
from keras_capsnet.data.synthetic.variants import get_variant, resolve_task
from keras_capsnet.preprocessing.augmentation import Augmentation
from keras_capsnet.schema import InputSchema, Named, Target, count_values, get_shapes
from keras_capsnet.support import arguments, memory
from keras_capsnet.support.errors import UserError

MAX_CACHED_BYTES = 2**31  # of decoded images; larger datasets are decoded in each epoch


def load(
    source: str | Path = MNIST_SAMPLE,
    *,
    task: str | None = None,
    validation_share: float = splits.DEFAULT_VALIDATION_FRACTION,
    test_share: float = splits.DEFAULT_TEST_FRACTION,
    seed: int = 0,
    batch_size: int | None = None,
    augmentation: Augmentation | None = None,
    **options: Any,
) -> Data:
    """Load a dataset, and hold out the splits that it lacks.

    Args:
        source: A tensorflow-datasets name, a directory, an archive, a table, or a file of arrays. Defaults
            to the bundled sample of MNIST.
        task: "classification", "regression" or "detection". By default it is detection if the source has object
            annotations, and otherwise classification. Or a generated classification variant of images on a black
            background: "overlapping" for pairs, as in MultiMNIST, or "affine" for training on translations
            and testing on affine transformations, as with affNIST.
        validation_share: The stratified fraction to hold out for validation, up to about 5,000 examples, if the
            source has no such split. Defaults to 0.1.
        test_share: The same for the test split, up to about 10,000 examples. Defaults to 0.15.
        seed: The seed of the splits and of the order of the training examples. Defaults to 0.
        batch_size: By default from 16 to 128 depending on the number of examples, and smaller for large inputs.
        augmentation: Random transformations of the training inputs. Defaults to None.
        **options: Fields of `ReaderOptions`, such as `label_column`, `group` and `input_shape`.

    Returns:
        A `Data`, whose `train`, `validation` and `test` are batched `tf.data.Dataset`s of (inputs, labels).

    Raises:
        UserError: If the source is unreadable or ambiguous, or if an option is invalid or does not apply to it.

    Examples:
        >>> data = load()
        >>> data.input_shape, data.num_classes, len(data.examples["test"])
        ((28, 28, 1), 10, 1000)

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), for the generated variants.
    """
    options |= {name: str(options[name]) for name in ("data_dir", "backgrounds") if options.get(name) is not None}
    task = sources.infer_task(source, task)
    data_source = sources.read_source(source, ReaderOptions(**options), resolve_task(task))
    sources.require_used_options(data_source, data_source.options)
    splits.require_used_fractions(data_source, validation_share, test_share)
    metadata = infer_metadata(data_source, task, validation_share, test_share, seed)
    return load_examples(metadata, data_source, batch_size, augmentation)


def infer_metadata(
    source: Source, task: str | None, validation_fraction: float, test_fraction: float, seed: int
) -> DatasetMetadata:
    """Sample the missing splits of `source` and infer its input schema, with the current inference rules."""
    if "train" not in source.splits:
        raise UserError(f"{source.name} has no training examples, only {' and '.join(source.splits)} ones.")
    source.target.require_learnable(source.get_labels("train"), source.name)
    held_out = splits.sample_missing_splits(source, source.cluster_ids, validation_fraction, test_fraction, seed)
    variant, shape = get_variant(task), source.options.input_shape
    source_shape = variant.get_source_shape(tuple(shape)) if variant and shape else shape
    schema = infer_input_schema(source, splits.get_train_mask(held_out, len(source.cluster_ids)), source_shape)
    if variant and isinstance(schema, dict):
        raise UserError(f"task={task!r} requires images alone; received the inputs {list(schema)}. Remove columns.")
    return build_metadata(source, variant.convert_schema(schema) if variant else schema, held_out, task, seed)


def build_metadata(
    source: Source, schema: Named[InputSchema], held_out: splits.HoldoutMasks, task: str | None, seed: int
) -> DatasetMetadata:
    """Return the metadata of `source` for a known input schema and known splits."""
    sizes = {name: split.size for name, split in source.splits.items()}
    sizes |= {name: int(mask.sum()) for name, mask in held_out.items()}
    sizes["train"] -= sum(sizes[name] for name in held_out)
    labels = source.get_labels("train")
    inferred_options = {name: value for name, value in source.raw.inferred_options.items() if value}
    return DatasetMetadata(
        reads=schema,
        target=get_task_target(source, task).adapt(labels[splits.get_train_mask(held_out, len(labels))]),
        fingerprint=source.fingerprint,
        group_fingerprint=source.group_fingerprint,
        held_out=held_out,
        sizes=sizes,
        options=source.options.copy_options(**inferred_options),
        task=task,
        seed=seed,
        group_columns=source.raw.group_columns,
        has_few_possible_rows=source.has_few_possible_rows,
    )


def get_task_target(source: Source, task: str | None) -> Target:
    """Return the target of `source`, converted to the type that the variant `task` requires."""
    variant = get_variant(task)
    return variant.target_class(source.target.names) if variant and variant.target_class else source.target


def load_examples(
    metadata: DatasetMetadata, source: Source, batch_size: int | None = None, augmentation: Augmentation | None = None
) -> Data:
    """Split and decode the examples of `source` as `metadata` specifies."""
    variant, raw_splits = get_variant(metadata.task), splits.apply_holdout(source, metadata.held_out)
    schema = metadata.reads.replace(shape=variant.get_source_shape(metadata.input_shape)) if variant else metadata.reads
    if augmentation:
        augmentation.validate_schema(metadata.reads, metadata.target)
    decoded_bytes = 2 * count_values(get_shapes(schema)) * sum(metadata.sizes.values())  # float16
    cache_images = decoded_bytes <= min(MAX_CACHED_BYTES, memory.get_total_bytes() / 4)
    examples = {
        name: (FrameExamples if source.has_object_labels else Examples).from_raw_split(
            split, schema, cache_images, f"The {name} split of {source.name}"
        )
        for name, split in raw_splits.items()
    }
    if variant:
        examples = variant.generate_splits(examples, metadata.target, schema, metadata.seed)
    batch_size = (
        metadata.default_batch_size if batch_size is None else arguments.validate_integer("batch_size", batch_size)
    )
    summary = format_summary(source, metadata.reads, raw_splits, metadata.held_out, metadata.seed)
    fields = {field.name: getattr(metadata, field.name) for field in dataclasses.fields(DatasetMetadata)}
    return Data(**fields, examples=examples, summary=summary, batch_size=batch_size, augmentation=augmentation)
