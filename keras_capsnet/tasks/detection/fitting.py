"""What a detector does around Keras's `fit` and `evaluate`."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from keras_capsnet.callbacks import CollapseMonitor
from keras_capsnet.ops.backend import ON_TENSORFLOW, has_accelerator
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks import training
from keras_capsnet.tasks.detection import batches, composition, objects, scenes, supervision
from keras_capsnet.tasks.detection.batches import AnnotatedFrames
from keras_capsnet.tasks.detection.layers import compute_children_grid
from keras_capsnet.tasks.detection.target import CELL_SIZE
from keras_capsnet.tasks.seen_examples import hash_inputs

if TYPE_CHECKING:
    from keras_capsnet.tasks.detection.detector import Detector

_SCALE_SAMPLE_FRAMES, _BUCKET_CELLS = 16, 32


def convert_labels(model: Detector, frames: AnnotatedFrames) -> np.ndarray:
    """Return the validated labels of `frames`, in the model's class order."""
    labels = model.target.convert_labels(frames.labels, frames.target) if frames.target else frames.labels
    model.target.validate(labels)
    return labels


def adapt_to_frames(model: Detector, frames: AnnotatedFrames) -> None:
    """Fix the scale of the inputs and the geometry of the classes, unless earlier training has."""
    labels, model.origin = convert_labels(model, frames), None
    if not model.preprocessor.is_adapted:
        indices = np.unique(np.linspace(0, len(frames) - 1, _SCALE_SAMPLE_FRAMES).astype(int))
        sample = [model.validate_frame(frames.read_frame(index), check_scale=False) for index in indices]
        model.preprocessor.adapt(np.array([(frame.min(), frame.max()) for frame in sample]), sample[0])
    if not model.target.lengths:
        target = frames.target
        if target and model.target.has_default_names and target.size == model.target.size:
            model.target = model.target.rename(target.names)
        if target and target.templates and target.names != model.target.names:
            raise UserError(
                f"The templates have the classes {list(target.names)}, and the model {list(model.class_names)}."
            )
        model.adopt_target(target if target and target.templates else model.target.infer_geometry(labels))


def encode_batch(model: Detector, frames: AnnotatedFrames) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Validate and encode the batch of `train_on_batch` or `test_on_batch`."""
    validate_frames(model, frames)
    return _encode_frames(model, frames)


def _encode_frames(model: Detector, frames: AnnotatedFrames) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return whole frames of one size as a batch, with the labels of the metrics and of the loss."""
    if not model.return_dict:
        raise UserError("The loss of whole frames needs their votes. Set model.return_dict = True.")
    labels, target = convert_labels(model, frames), model.target
    pixels = np.stack([model.conform_frame(frames.read_frame(index)) for index in range(len(frames))]).astype("float32")
    if has_accelerator():  # XLA compiles the step for each size
        padding = [(0, -size % (_BUCKET_CELLS * target.stride)) for size in pixels.shape[1:3]]
        pixels = np.pad(pixels, [(0, 0), *padding, (0, 0)], constant_values=pixels.min())
    grid, votes = compute_children_grid(pixels.shape[1:3], target), []
    for rows in map(objects.remove_padding, labels):
        owners = model.assign_children(rows, supervision.assign_boxes(rows, grid, target.stride), target.stride)
        votes.append(supervision.build_expected_votes(rows, owners, 1, target))
    return pixels, {"objects": labels, "votes": np.stack(votes)}


def validate_frames(model: Detector, frames: AnnotatedFrames) -> np.ndarray:
    """Raise any error now, and not from within `tf.data`. Return the hashes of the frames."""
    convert_labels(model, frames)
    if frames.identities is not None:  # `data.load` has decoded every file
        model.validate_frame(frames.read_frame(0))
        return frames.identities
    return np.concatenate(
        [hash_inputs(model.validate_frame(frames.read_frame(index))[None]) for index in range(len(frames))]
    )


def create_frame_stream(model: Detector, frames: AnnotatedFrames) -> Any:
    """Return batches of one validated frame each. Each replica gets a copy, which changes no metric."""
    copy_count = model.distribute_strategy.num_replicas_in_sync if ON_TENSORFLOW else 1
    return batches.create_stream(
        lambda index: _encode_frames(model, frames.take([index] * copy_count)), range(len(frames)), False
    )


def _create_sampler(
    model: Detector, frames: AnnotatedFrames, seed: int
) -> scenes.FrameSampler | composition.SceneComposer:
    target = model.target
    if frames.target and frames.target.templates and frames.target.names == target.names:
        return composition.SceneComposer(frames.target, target.downsampling, seed)
    low, high = model.value_range or (0, 1)
    labels = convert_labels(model, frames)
    target.require_learnable(labels, "this data")
    return scenes.FrameSampler(
        lambda index: (model.conform_frame(frames.read_frame(index)).astype("float32") - low) / (high - low),
        labels,
        target,
    )


def _create_patch_stream(model: Detector, frames: AnnotatedFrames, batch_size: int, steps: range, seed: int) -> Any:
    """Return batches that depend only on `seed` and their step, so that a resumed run continues exactly."""
    sampler, target = _create_sampler(model, frames, seed), model.target

    def create_batch(step: int) -> Any:
        rng = np.random.default_rng((seed, step))
        samples = [sampler.sample_scene(rng, batches.PATCH_SIZE) for _ in range(batch_size)]
        votes = [
            supervision.build_expected_votes(
                rows, model.assign_children(rows, owners, CELL_SIZE), target.downsampling, target
            )
            for _, rows, owners in samples
        ]
        return {"patches": np.stack([sample.pixels for sample in samples]).astype("float32", copy=False)}, {
            "votes": np.stack(votes)
        }

    return batches.create_stream(create_batch, steps, True)


@contextlib.contextmanager
def prepare_fit(model: Detector, arguments: dict[str, Any], seed: int | None) -> Iterator[None]:
    """Edit the `arguments` of `fit` in place, so that it trains on patches and validates on whole frames."""
    for name in ("class_weight", "sample_weight"):
        if arguments.get(name) is not None:
            raise UserError(f"{name} does not apply to a detector, which samples rare classes more often. Remove it.")
    frames, validation = (
        AnnotatedFrames.from_data(arguments.get("x"), arguments.pop("y", None)),
        arguments.get("validation_data"),
    )
    if validation is not None:
        validation = AnnotatedFrames.from_data(
            *(validation[:2] if isinstance(validation, tuple | list) else [validation])
        )
    if (fraction := arguments.pop("validation_split", 0)) and validation is None:
        if not 0 < (count := int(len(frames) * (1 - fraction))) < len(frames):
            raise UserError(f"validation_split={fraction} of {len(frames)} frames leaves a split empty.")
        frames, validation = frames.take(range(count)), frames.take(range(count, len(frames)))
    adapt_to_frames(model, frames)
    model.seen_examples = model.seen_examples.add(train=validate_frames(model, frames))
    if validation is not None:
        model.seen_examples = model.seen_examples.add(validation=validate_frames(model, validation))
        arguments["validation_data"] = create_frame_stream(model, validation)

    batch_size = arguments.pop("batch_size", None) or batches.PATCH_BATCH_SIZE
    step_count = arguments.get("steps_per_epoch") or batches.count_epoch_steps(len(frames), batch_size)
    first_step, epochs = arguments.get("initial_epoch", 0) * step_count, arguments.get("epochs", 1)
    steps = range(first_step, max(epochs * step_count, first_step) + 1)
    stream = _create_patch_stream(
        model, frames, batch_size, steps, int(np.random.randint(2**31)) if seed is None else seed
    )
    user_callbacks = arguments.get("callbacks")
    callbacks = [
        *(getattr(user_callbacks, "callbacks", user_callbacks) or []),
        CollapseMonitor(np.zeros(0), np.zeros(0)),
    ]
    arguments.update(x=stream, steps_per_epoch=step_count, shuffle=False, callbacks=callbacks)
    with training.plan_schedule(model, callbacks, stream, step_count):
        yield
