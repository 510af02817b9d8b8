"""The affine warp of images, masks and poses, against a float64 reference. It runs on every Keras backend."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops
from scipy import ndimage

from keras_capsnet.ops import affine
from keras_capsnet.ops.backend import ON_PYTORCH, ON_TENSORFLOW, use_portable_ops
from keras_capsnet.support.errors import UserError

if ON_TENSORFLOW:
    import tensorflow as tf

requires_tensorflow = pytest.mark.skipif(not ON_TENSORFLOW, reason="requires the TensorFlow backend")
SCIPY_MODES = {"constant": "grid-constant", "nearest": "nearest", "mirror": "mirror"}
GRIDS = [((11,), (14,)), ((9, 12), None), ((9, 12), (13, 8)), ((1, 7), (3, 7)), ((6, 7, 8), (7, 6, 8))]
SEEDS = st.integers(0, 2**32 - 1)
to_numpy = ops.convert_to_numpy


def sample_parameters(rng, batch_size, rank):
    return {
        "rotation": rng.uniform(-180, 180, batch_size),
        "shear": rng.uniform(-0.3, 0.3, batch_size),
        "scale": rng.uniform(0.8, 1.25, (batch_size, rank)) * rng.choice([-1, 1], (batch_size, rank)),
        "translation": rng.uniform(-2, 2, (batch_size, rank)),
    }


def warp_with_scipy(images, parameters, fill_mode, output_grid=None, order=1):
    """Warp (batch, *grid, channels) in float64, one plane at a time."""
    grid, warped = images.shape[1:-1], []
    rank, output_grid = len(grid), output_grid or grid
    for image, degrees, shear, scale, translation in zip(images.astype("float64"), *parameters.values(), strict=True):
        cos, sin, matrix = np.cos(np.radians(degrees)), np.sin(np.radians(degrees)), np.eye(rank)
        if rank > 1:
            matrix[:2, :2] = np.array([[1, shear], [0, 1]]) @ np.array([[cos, sin], [-sin, cos]])
        inverse = np.linalg.inv(np.diag(scale) @ matrix)[::-1, ::-1]  # from (x, y, z) to the order of the axes
        offset = np.subtract(grid, 1) / 2 - inverse @ (np.subtract(output_grid, 1) / 2 + translation[::-1])
        options = {"output_shape": output_grid, "order": order, "mode": SCIPY_MODES[fill_mode]}
        planes = [ndimage.affine_transform(plane, inverse, offset, **options) for plane in np.moveaxis(image, -1, 0)]
        warped.append(np.stack(planes, axis=-1))
    return np.array(warped)


def compute_gradients(function, *arrays):
    tensors = [ops.convert_to_tensor(array, "float32") for array in arrays]
    if ON_TENSORFLOW:
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            loss = function(*tensors)
        return tape.gradient(loss, tensors)
    if ON_PYTORCH:
        import torch

        return torch.autograd.grad(function(*(tensor.requires_grad_() for tensor in tensors)), tensors)
    import jax

    return jax.jit(jax.grad(function, range(len(tensors))))(*tensors)


@pytest.mark.parametrize("fill_mode", SCIPY_MODES)
@pytest.mark.parametrize(("grid", "output_grid"), GRIDS)
def test_images_and_masks_match_scipy(grid, output_grid, fill_mode):
    rng = np.random.default_rng(0)
    parameters, images = sample_parameters(rng, 4, len(grid)), rng.random((4, *grid, 2))
    transform = affine.create_transform(**parameters, rank=len(grid))
    warped = to_numpy(affine.warp_images(images, transform, fill_mode, output_grid))
    np.testing.assert_allclose(warped, warp_with_scipy(images, parameters, fill_mode, output_grid), atol=1e-5)
    masks = rng.choice([1, 7, 200], (4, *grid)).astype("uint8")
    warped_masks = to_numpy(affine.warp_masks(masks, transform, fill_mode, output_grid))
    expected_masks = warp_with_scipy(masks[..., None], parameters, fill_mode, output_grid, order=0)[..., 0]
    assert warped.dtype == "float32" and warped_masks.dtype == "uint8"
    np.testing.assert_array_equal(warped_masks, expected_masks)


def test_rotation_is_counterclockwise_and_y_points_down():
    images = np.random.default_rng(0).random((3, 5, 5, 1), "float32")

    def warp(**parameters):
        return to_numpy(affine.warp_images(images, affine.create_transform(**parameters)))

    np.testing.assert_allclose(warp(rotation=90), np.rot90(images, axes=(1, 2)), atol=1e-6)
    np.testing.assert_allclose(warp(translation=(1, 2))[:, 2:, 1:], images[:, :-2, :-1], atol=1e-7)
    np.testing.assert_allclose(warp(scale=(-1, 1)), images[:, :, ::-1], atol=1e-7)
    np.testing.assert_allclose(warp(shear=1)[:, 3, 1:], images[:, 3, :-1], atol=1e-7)


@given(SEEDS)
def test_masks_and_poses_move_with_their_images(seed):
    rng, grid, output_grid = np.random.default_rng(seed), (44, 52), (72, 64)
    poses = rng.uniform((23, 19, -180, 14), (29, 25, 180, 20), (3, 1, 4))

    def get_endpoints(poses):
        """Return the tail and the head of each object, of shape (batch, 2), as x + iy."""
        x, y, degrees, length = np.moveaxis(poses, -1, 0)
        return x + 1j * y + length * np.exp(-1j * np.radians(degrees)) * [-0.5, 0.5]

    def get_pixel_centers(grid):
        rows, columns = np.indices(grid) + 0.5
        return (columns + 1j * rows)[..., None]

    def compute_centroids(weights):
        return (weights * get_pixel_centers(output_grid)).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))

    # Each endpoint is a Gaussian blob in its own channel, and a disk of its own class.
    images = np.exp(-(np.abs(get_pixel_centers(grid) - get_endpoints(poses)[:, None, None]) ** 2) / 8)
    masks = ((images > 0.2) @ [1, 2]).astype("int32")
    transform = affine.create_transform(**sample_parameters(rng, 3, 2))
    warped = to_numpy(affine.warp_images(images, transform, output_grid=output_grid))
    one_hot = to_numpy(affine.warp_masks(masks, transform, output_grid=output_grid))[..., None] == [1, 2]
    endpoints = get_endpoints(to_numpy(affine.transform_poses(poses, transform, grid, output_grid)))
    np.testing.assert_allclose(compute_centroids(warped), endpoints, atol=0.05)
    np.testing.assert_allclose(compute_centroids(one_hot), endpoints, atol=0.6)
    assert one_hot[warped > 0.45].all() and not one_hot[warped < 0.05].any()


@given(SEEDS)
def test_inverse_transform_restores_poses(seed):
    rng = np.random.default_rng(seed)
    poses = rng.uniform((0, 0, -179, 1), (30, 20, 179, 9), (3, 5, 4))
    transform = affine.create_transform(**sample_parameters(rng, 3, 2))
    moved = affine.transform_poses(poses, transform, (20, 30), (25, 21))
    restored = affine.transform_poses(moved, transform.invert(), (25, 21), (20, 30))
    np.testing.assert_allclose(to_numpy(restored), poses, atol=1e-3)


def test_unknown_angle_stays_unknown_and_its_length_follows_the_area():
    poses = affine.transform_poses([[[5, 4, np.nan, 3]]], affine.create_transform(scale=(-8, 2)), (8, 8))
    np.testing.assert_allclose(to_numpy(poses), [[[-4, 4, np.nan, 12]]])


@pytest.mark.parametrize("fill_mode", SCIPY_MODES)
def test_gradients_match_finite_differences_of_the_reference(fill_mode):
    rng = np.random.default_rng(1)
    inputs = {"images": rng.random((2, 6, 7, 2)), **sample_parameters(rng, 2, 2)}
    weights = rng.normal(size=(2, 6, 7, 2)).astype("float32")

    def compute_loss(images, *parameters):
        warped = affine.warp_images(images, affine.create_transform(*parameters), fill_mode)
        return ops.sum(ops.multiply(warped, weights))

    def compute_reference_loss(images, **parameters):
        return np.sum(warp_with_scipy(images, parameters, fill_mode) * weights)

    for (name, value), gradient in zip(inputs.items(), compute_gradients(compute_loss, *inputs.values()), strict=True):
        step = 1e-7 * rng.normal(size=value.shape)
        after, before = (compute_reference_loss(**inputs | {name: value + sign * step}) for sign in (1, -1))
        assert np.sum(to_numpy(gradient) * step) == pytest.approx((after - before) / 2, rel=1e-3), name


@pytest.mark.skipif(ON_PYTORCH, reason="requires XLA")
@pytest.mark.slow
def test_new_values_reuse_one_xla_compilation():
    def warp_all(images, masks, poses, parameters):
        transform = affine.create_transform(**parameters)
        warped = affine.warp_images(images, transform, "nearest")
        return warped, affine.warp_masks(masks, transform), affine.transform_poses(poses, transform, (9, 12))

    def trace(*inputs):
        traces.append(None)
        return warp_all(*inputs)

    if ON_TENSORFLOW:
        compiled = tf.function(trace, jit_compile=True, autograph=False)
    else:
        import jax

        compiled = jax.jit(trace)
    rng, traces, programs = np.random.default_rng(0), [], set()
    for _ in range(2):
        arrays = rng.random((3, 9, 12, 2)), rng.integers(5, size=(3, 9, 12)), rng.uniform(0, 9, (3, 2, 4))
        inputs = keras.tree.map_structure(ops.convert_to_tensor, (*arrays, sample_parameters(rng, 3, 2)))
        for actual, expected in zip(compiled(*inputs), warp_all(*inputs), strict=True):
            np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-4)
        assert len(traces) == 1
        if ON_TENSORFLOW:  # XLA recompiles without retracing if it needs an argument's value as a constant
            hlo = compiled.experimental_get_compiler_ir(*inputs)()
            programs.add(hlo)
    assert len(programs) <= 1


@requires_tensorflow
@pytest.mark.parametrize("fill_mode", ["constant", "nearest"])
def test_kernel_and_gather_agree_for_a_dynamic_batch_size(fill_mode):
    rng = np.random.default_rng(0)
    images, angles = rng.random((5, 20, 31, 3), "float32"), rng.uniform(-180, 180, 5).astype("float32")

    def trace_warp():
        def warp(images, angles):
            return affine.warp_images(images, affine.create_transform(angles, 0.2, 0.9, (3, -1)), fill_mode, (25, 25))

        signature = tf.TensorSpec((None, 20, 31, 3)), tf.TensorSpec((None,))
        return tf.function(warp, autograph=False).get_concrete_function(*signature)

    kernel = trace_warp()
    with use_portable_ops():
        gather = trace_warp()
    for function, uses_kernel in ((kernel, True), (gather, False)):
        assert ("ImageProjectiveTransformV3" in {op.type for op in function.graph.get_operations()}) == uses_kernel
        assert function.output_shapes.as_list() == [None, 25, 25, 3]
        assert function(images[:0], angles[:0]).shape == (0, 25, 25, 3)
    np.testing.assert_allclose(kernel(images, angles), gather(images, angles), atol=1e-5)


@requires_tensorflow
@pytest.mark.parametrize("grid", [(30,), (21, 30), (10, 12, 14)])
def test_augmentation_transform_reproduces_its_shifts_and_flips(grid):
    from keras_capsnet.preprocessing.augmentation import TRANSFORM_UNIFORM_COUNT, Augmentation

    rng, augmentation = np.random.default_rng(0), Augmentation(shift=0.2, flip=True)
    masks, uniforms = rng.integers(9, size=(16, *grid)), rng.random((16, TRANSFORM_UNIFORM_COUNT), "float32")
    warped = affine.warp_masks(masks, augmentation.compute_transform(uniforms, grid), "nearest")
    np.testing.assert_array_equal(warped, augmentation(tf.constant(masks[..., None], tf.float32), uniforms)[..., 0])


@requires_tensorflow
@given(SEEDS, st.booleans())
def test_augmentation_transform_reproduces_its_rotation_inside_the_shift_margin(seed, flip):
    from keras_capsnet.preprocessing.augmentation import TRANSFORM_UNIFORM_COUNT, Augmentation

    rng, augmentation = np.random.default_rng(seed), Augmentation(shift=0.1, rotation=180, zoom=0.3, flip=flip)
    images, uniforms = rng.random((8, 20, 30, 2), "float32"), rng.random((8, TRANSFORM_UNIFORM_COUNT), "float32")
    warped = affine.warp_images(images, augmentation.compute_transform(uniforms, (20, 30)), "nearest")
    np.testing.assert_allclose(warped[:, 2:-2, 3:-3], augmentation(images, uniforms)[:, 2:-2, 3:-3], atol=2e-5)


def test_invalid_arguments_are_named_in_the_error():
    images, transform = np.zeros((1, 4, 4, 1)), affine.create_transform()
    for function, message in [
        (lambda: affine.create_transform(rank=4), "rank must be"),
        (lambda: affine.warp_images(images, transform, "wrap"), "fill_mode must be"),
        (lambda: affine.warp_images(images, transform, output_grid=(4,)), r"output_grid=\(4,\)"),
        (lambda: affine.warp_masks(images, transform), r"grid=\(4, 4, 1\)"),
        (lambda: affine.transform_poses(np.zeros((1, 1, 4)), transform, (4, 4, 4)), "Poses require"),
    ]:
        with pytest.raises(UserError, match=message):
            function()
