"""Requirements that only a GPU enforces, checked on a CPU by running the accelerator code paths."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from accelerators import simulate_accelerator
from runtimes import RUNTIMES
from tensorflow.python.framework import convert_to_constants, kernels

import keras_capsnet as kc
from keras_capsnet.ops import backend

BATCH_SIZE = 5  # Differs from the size of every other axis.
SMALL_HEAD = {"primary_types": 2, "capsule_dim": 4, "decoder_units": [8]}
SMALL_ARCHITECTURE = {**SMALL_HEAD, "stem": [(4, (3, 3), (2, 2))]}


def build_capsnet_case(image_size=8, architecture=SMALL_ARCHITECTURE, **options):
    """Return a compiled `CapsNet`, a batch of inputs and its labels."""
    options = {"routing_iterations": 2, "value_range": (0, 1), **options}
    model = kc.CapsNet((image_size, image_size, 1), 3, architecture=architecture, **options)
    model.compile()
    x = np.random.default_rng(0).random((BATCH_SIZE, image_size, image_size, 1), "float32")
    class_indices = np.arange(BATCH_SIZE) % 3
    return model, x, np.eye(3, dtype="float32")[class_indices] if model.multi_label else class_indices


def build_regressor_case():
    """A signal passes through every layer that only regression has."""
    model = kc.CapsRegressor((12, 1), 2, routing_iterations=1, architecture={"stem": [(4, 3, 2)], "primary_types": 2})
    x, y = (np.random.default_rng(0).random((BATCH_SIZE, *shape), "float32") for shape in ((12, 1), (2,)))
    model.compile()
    model.adapt(x, y)
    model.get_layer("standardized").kernel.assign(np.full((128, 2), 0.1))
    return model, x, y


def build_masked_sequence_case():
    inputs = keras.Input((6, 4))
    parents = kc.layers.RoutedCapsules(3, 4, 2, shared_weights=True)(keras.layers.Masking()(inputs))
    model = keras.Model(inputs, kc.layers.CapsuleLength()(parents))
    model.compile(kc.optimizers.OneCycleAdam(), kc.losses.MarginLoss())
    x = np.random.default_rng(0).random((BATCH_SIZE, 6, 4), "float32") * np.tri(BATCH_SIZE, 6, 1, "float32")[..., None]
    return model, x, np.arange(BATCH_SIZE) % 3


def build_mixed_table_case():
    fields = {"columns": ("a", "b"), "means": (0, 0), "stds": (1, 1), "categories": {"b": ("x", "y")}}
    model = kc.CapsNet(kc.schema.InputSchema("table", (2,), impute=True, indicators=(0,), **fields), 3)
    model.compile()
    return model, np.float32([[0.5, 0], [np.nan, 1], [-1, np.nan], [2, 1], [0, 0]]), np.arange(BATCH_SIZE) % 3


MODEL_CASES = {
    "compact": build_capsnet_case,
    "paper": lambda: build_capsnet_case(18, SMALL_HEAD, preset="paper"),
    "efficient": lambda: build_capsnet_case(
        11, {**SMALL_ARCHITECTURE, "stem": [(16, (3, 3), (2, 2))]}, preset="efficient"
    ),
    "deep": lambda: build_capsnet_case(
        preset="deep", architecture={**SMALL_ARCHITECTURE, "blocks": [(2, 4, (2, 2), True)]}
    ),
    "pose": lambda: build_capsnet_case(
        preset="pose", architecture={"stem": [(2, 3, 2)], "jitter": (0, 0, 0)}, routing_iterations=1
    ),
    "leaky, multi-label": lambda: build_capsnet_case(routing="leaky", multi_label=True),
    "em, mixed_float16": lambda: build_capsnet_case(routing="em", dtype="mixed_float16"),
    "regressor": build_regressor_case,
    "mixed table": build_mixed_table_case,
    "masked sequences": build_masked_sequence_case,
}


def test_model_cases_cover_every_preset_and_routing():
    routings = {preset.routing for preset in kc.presets.PRESETS.values()} | {name.split(",")[0] for name in MODEL_CASES}
    assert set(kc.presets.PRESETS) <= set(MODEL_CASES) and set(kc.routing.ALGORITHMS) <= routings


def list_nodes(graph_def):
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def is_missing_gpu_kernel(node):
    """Return whether `node` has a floating-point dtype, and TensorFlow registers no GPU kernel for its dtypes."""

    def supports_dtypes(kernel):
        constraints = ((node.attr[entry.name], entry.allowed_values.list.type) for entry in kernel.constraint)
        return all({*attr.list.type, attr.type} - {0} <= set(allowed_dtypes) for attr, allowed_dtypes in constraints)

    registered_kernels = kernels.get_registered_kernels_for_op(node.op).kernel
    has_float_dtype = any(attr.type and tf.as_dtype(attr.type).is_floating for attr in node.attr.values())
    return has_float_dtype and not any(
        kernel.device_type in ("GPU", "DEFAULT") and supports_dtypes(kernel) for kernel in registered_kernels
    )


@pytest.mark.parametrize("name", MODEL_CASES)
@pytest.mark.slow
def test_steps_compile_once_and_have_gpu_kernels(name, monkeypatch):
    simulate_accelerator(monkeypatch)
    model, x, y = MODEL_CASES[name]()
    model.optimizer.build(model.trainable_variables)
    model.test_on_batch(x, y)  # Builds the metrics.
    batch, variables = (tf.constant(x), tf.constant(y)), [*model.variables, *model.optimizer.variables]
    initial_values = [variable.numpy() for variable in variables]
    for step in (lambda x, y: model.train_step((x, y))["loss"], lambda x, y: model.predict_step((x,))):
        graph_step, xla_step = (tf.function(step, jit_compile=use_xla, autograph=False) for use_xla in (False, True))
        # XLA omits compile-time constants from the program's parameters, and recompiles for each new value of one.
        program = xla_step.experimental_get_compiler_ir(*batch)(stage="stablehlo")
        parameters = next(line for line in program.splitlines() if "@main(" in line).split("->")[0]
        assert parameters.count("tensor<") == len(batch) + len(xla_step.get_concrete_function(*batch).captured_inputs)

        results = []
        for function in (graph_step, xla_step):
            model.reset_metrics()
            for variable, value in zip(variables, initial_values, strict=True):
                variable.assign(value)
            results.append(function(*batch).numpy())
        np.testing.assert_allclose(*results, rtol=2e-2 if "16" in name else 1e-4, equal_nan=False)

        nodes = list_nodes(graph_step.get_concrete_function(*batch).graph.as_graph_def())
        assert {node.op for node in nodes if is_missing_gpu_kernel(node)} == set()
        assert not [node.name for node in nodes if "CPU" in node.device or "PyFunc" in node.op]
    assert [variable.path for variable in variables if variable.dtype == "int32"] == []


def test_kernel_registry_identifies_operations_without_gpu_kernel():
    function = tf.function(lambda x: tf.nn.fractional_avg_pool(tf.exp(x), [1, 1.5, 1.5, 1])[0], autograph=False)
    nodes = list_nodes(function.get_concrete_function(tf.ones((1, 4, 4, 1))).graph.as_graph_def())
    assert {node.op for node in nodes if is_missing_gpu_kernel(node)} == {"FractionalAvgPool"}


def test_private_tensorflow_api_detects_xla_compilation():
    results = [
        tf.function(lambda: backend.is_xla_compiling(), jit_compile=use_xla, autograph=False)()
        for use_xla in (False, True)
    ]
    assert results == [False, True], "tf.__internal__.get_enclosing_xla_context has changed: update `is_xla_compiling`"


def test_private_keras_attributes_hold_adam_moments():
    optimizer, weights = kc.optimizers.OneCycleAdam(), [keras.Variable(np.ones(size, "float32")) for size in (2, 3)]
    optimizer.apply([tf.ones(2), 2 * tf.ones(3)], weights)
    actual = [float(moment[0]) for moment in optimizer.get_moments(weights[1])]
    assert actual == pytest.approx([0.2, 0.004], rel=1e-3), "Keras renamed Adam's private moment attributes"


# Exported models

TF32_OP_TYPES = {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "DepthwiseConv2dNative"}


def round_to_tf32(values):
    """Round float32 `values` from 23 to 10 mantissa bits."""
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(values, tf.int32) + 2**12, -(2**13)), tf.float32)


def run_with_tf32(function, inputs):
    """Run the concrete `function` with every matmul and convolution input rounded to TF32, as a GPU may do."""
    frozen_function = convert_to_constants.convert_variables_to_constants_v2(function, aggressive_inlining=True)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen_function.graph.as_graph_def(), name="")
        for operation in [operation for operation in graph.get_operations() if operation.type in TF32_OP_TYPES]:
            for index, operand in enumerate(operation.inputs):
                operation._update_input(index, round_to_tf32(operand))
        with tf.compat.v1.Session() as session:
            return session.run(frozen_function.outputs[0].name, {frozen_function.inputs[0].name: inputs})


@pytest.fixture
def low_variance_em_case():
    """An EM routing model, and children whose large, nearly equal votes make its variances prone to cancellation."""
    layer, rng = kc.layers.RoutedCapsules(10, 16, routing="em"), np.random.default_rng(0)
    model = keras.Sequential([keras.Input((256, 8), name="inputs"), layer])
    layer.kernel.assign(rng.normal(0, 1.5, (10, 16, 8, 1)) + rng.normal(0, 0.1, (10, 16, 8, 256)))
    return model, kc.ops.squash(rng.normal(3, 1, (16, 256, 8)).astype("float32")).numpy()


@pytest.mark.parametrize("exporter", ["keras_capsnet", "keras", "converter"])
def test_em_routing_exported_on_cpu_is_accurate_under_tf32(low_variance_em_case, exporter, tmp_path):
    model, children = low_variance_em_case
    if exporter == "converter":  # The graph that the LiteRT and ONNX converters receive.
        with backend.use_portable_ops():
            function = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((None, 256, 8)))
    else:
        if exporter == "keras_capsnet":
            path = kc.export_saved_model(model, tmp_path)
        else:
            path = model.export(tmp_path) or tmp_path
        saved_model = tf.saved_model.load(path)
        function = saved_model.signatures["serving_default"]
    for inputs in (children, children[:1]):
        expected = model(inputs).numpy()
        assert 1e-5 < np.abs(run_with_tf32(function, inputs) - expected).max() / np.abs(expected).max() < 2e-3


def test_onnx_export_of_em_routing_uses_matmul_only_for_votes(low_variance_em_case, tmp_path):
    import onnx

    model, children = low_variance_em_case
    path = kc.export.export_onnx(model, tmp_path)
    assert sum(node.op_type in ("MatMul", "Gemm", "Einsum", "Conv") for node in onnx.load(path).graph.node) == 1
    np.testing.assert_allclose(RUNTIMES["onnx"](path, children), model(children), atol=1e-3)


# Dynamic batch size

LAYER_CASES = {
    "dynamic": (lambda: kc.layers.RoutedCapsules(3, 4), (6, 4)),
    "em": (lambda: kc.layers.RoutedCapsules(3, 4, 2, "em"), (6, 4)),
    "attention": (lambda: kc.layers.RoutedCapsules(3, 4, routing="attention"), (6, 4)),
    "ConvCapsules": (lambda: kc.layers.ConvCapsules(2, 4, 2, routing_iterations=2), (3, 3, 2, 4)),
    "wide first layer": (lambda: kc.layers.FeatureMaps(128, 3), (6, 6, 1)),
    "Toom-Cook convolution": (lambda: kc.layers.PrimaryCapsules(16, 8, 9, 2), (20, 20, 128)),
}


@pytest.mark.parametrize("name", LAYER_CASES)
def test_input_gradients_with_dynamic_batch_size_match_eager(name):
    create_layer, shape = LAYER_CASES[name]
    layer = create_layer()
    layer.build((None, *shape))

    def compute_saliency(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            target = layer(inputs)[:, 0] ** 2
        return tape.gradient(target, inputs)

    graph_function = tf.function(compute_saliency, input_signature=[tf.TensorSpec((None, *shape))], autograph=False)
    for batch_size in (1, 4, 24):
        inputs = tf.random.normal((batch_size, *shape))
        expected = compute_saliency(inputs).numpy()
        np.testing.assert_allclose(graph_function(inputs), expected, atol=2e-3 * np.abs(expected).max())


def test_keras_onnx_export_supports_single_example_branch(tmp_path):
    model = keras.Sequential([keras.Input((6, 4), name="inputs"), kc.layers.RoutedCapsules(3, 4, 2)])
    children = np.random.default_rng(0).normal(size=(3, 6, 4)).astype("float32")
    expected = model(children).numpy()
    model.export(str(path := tmp_path / "model.onnx"), format="onnx", verbose=False)
    for batch_size in (1, 3):
        np.testing.assert_allclose(RUNTIMES["onnx"](path, children[:batch_size]), expected[:batch_size], atol=1e-5)
