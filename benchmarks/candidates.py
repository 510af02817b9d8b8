"""The benchmark candidates. Each `create_*` factory builds one, and returns its timed operations by name."""

import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import plain
import stablehlo
from PIL import Image

import keras_capsnet as kc  # the import enables the BFC allocator for the baseline too

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import baseline
    import tensorflow as tf
else:
    baseline = plain

MNIST_SHAPE = (28, 28, 1)
scratch_directory = tempfile.TemporaryDirectory()
keras.utils.set_random_seed(0)


def _build_models(preset, shape, num_classes, iterations, example_count):
    """Return the training model, its training data, the inference model and its inputs."""
    x = np.random.random((example_count, *shape)).astype("float32")
    y = np.random.randint(num_classes, size=example_count)
    if preset == "baseline":
        trainer, classifier = baseline.build_models(shape, num_classes, iterations)
        one_hot = np.eye(num_classes, dtype="float32")[y]
        return trainer, ([x, one_hot], [one_hot, x]), classifier, x
    model = kc.CapsNet(shape, num_classes, preset=preset, routing_iterations=iterations)
    model.compile()
    return model, (x, y), model, x


def create_step(preset, shape, num_classes, iterations, batch_size):
    trainer, training_data, classifier, x = _build_models(preset, shape, num_classes, iterations, batch_size)
    return {"train": lambda: trainer.train_on_batch(*training_data), "predict": lambda: classifier.predict_on_batch(x)}


def create_gpu_step(preset, batch_size, jit_compile="auto"):
    """One training step on the GPU code paths. Keras returns the loss as a float, which synchronizes the device."""
    trainer, training_data = build_gpu_trainer(preset, batch_size)
    if jit_compile != "auto":
        trainer.jit_compile = jit_compile
    return {"train": lambda: trainer.train_on_batch(*training_data)}


def create_gpu_epoch(preset, batch_size, step_count, steps_per_execution):
    """One epoch of `fit` on arrays, which includes the host overhead of each step."""
    trainer, training_data = build_gpu_trainer(preset, batch_size * step_count)
    trainer.steps_per_execution = steps_per_execution
    return {"train": lambda: trainer.fit(*training_data, batch_size=batch_size, verbose=0)}


def build_gpu_trainer(preset, example_count):
    """Select the GPU code paths on any device, and return the training model and its training data."""
    for name, module in list(sys.modules.items()):
        if name.startswith("keras_capsnet.") and "has_accelerator" in vars(module):
            module.has_accelerator = lambda: True
    return _build_models(preset, MNIST_SHAPE, 10, 3, example_count)[:2]


def create_stablehlo_step(path):
    return {"train": stablehlo.load_train_step(path)}


def create_epoch(preset, batch_size, step_count):
    trainer, training_data, classifier, x = _build_models(preset, MNIST_SHAPE, 10, 3, batch_size * step_count)
    options = {"batch_size": batch_size, "verbose": 0}
    return {
        "train": lambda: trainer.fit(*training_data, **options),
        "predict": lambda: classifier.predict(x, **options),
    }


class TrainableOffset(keras.layers.Layer):
    """A weight upstream of the timed layer, so that training also computes the gradient of that layer's input."""

    def build(self, input_shape):
        self.offset = self.add_weight((), "zeros")

    def call(self, inputs):
        return inputs + self.offset


def create_layer_step(use_package, layer_type, shape, batch_size, arguments=()):
    if layer_type == "primary":
        layer = kc.layers.PrimaryCapsules(32, 8, 9, 2) if use_package else plain.build_primary_capsules()
    elif layer_type == "conv":
        layer = kc.layers.ConvCapsules(8, 8, 3, padding="same") if use_package else plain.PlainConvCapsules(8, 8)
    else:
        layer = (kc.layers.RoutedCapsules if use_package else plain.PlainRoutedCapsules)(*arguments)
    inference_model = keras.Sequential([keras.Input(shape), layer])
    training_model = keras.Sequential([keras.Input(shape), TrainableOffset(), layer])
    training_model.compile("sgd", "mse")
    x = keras.ops.convert_to_tensor(np.random.normal(0, 0.3, (batch_size, *shape)).astype("float32"))
    y = keras.ops.zeros((batch_size, *training_model.output_shape[1:]))
    return {
        "train": lambda: training_model.train_on_batch(x, y),
        "predict": lambda: inference_model.predict_on_batch(x),
    }


def create_serving_requests(preset, batch_sizes, calibrated=False):
    _, _, classifier, x = _build_models(preset, MNIST_SHAPE, 10, 3, max(batch_sizes))
    if calibrated:
        classifier.calibrate(np.random.random((1000, *MNIST_SHAPE)), np.arange(1000) % 10)
    if preset == "baseline":
        classifier.export(export_directory := scratch_directory.name, verbose=False)
    else:
        export_directory = kc.export_saved_model(classifier, scratch_directory.name)
    # TF Serving cannot call this package's compiled kernels.
    tf.config.optimizer.set_experimental_options({"implementation_selector": False})
    signature = tf.saved_model.load(export_directory).signatures["serving_default"]
    [name] = signature.structured_input_signature[1]

    def create_request(inputs):
        return lambda: [output.numpy() for output in signature(**{name: inputs}).values()]

    return {str(batch_size): create_request(tf.constant(x[:batch_size])) for batch_size in batch_sizes}


def create_predict_command(preset):
    """A new process that classifies one image. The baseline loads weights, because it cannot load a .keras file."""
    _, _, classifier, _ = _build_models(preset, MNIST_SHAPE, 10, 3, 1)
    Image.new("L", MNIST_SHAPE[:2]).save(image := Path(scratch_directory.name, "digit.png"))
    if preset == "baseline":
        classifier.save_weights(path := Path(scratch_directory.name, "baseline.weights.h5"))
        script = (
            "import sys, baseline, keras, numpy; model = baseline.build_models()[1]; model.load_weights(sys.argv[1]); "
            "print(model.predict(numpy.array(keras.utils.load_img(sys.argv[2], 'grayscale'))[None]).argmax())"
        )
        command_line = [sys.executable, "-c", script, path, image]
    else:
        classifier.save(path := Path(scratch_directory.name, "model.keras"))
        command_line = [sys.executable, "-m", "keras_capsnet", "predict", path, image]
    return {"predict": lambda: subprocess.run(command_line, cwd=Path(__file__).parent, capture_output=True, check=True)}


def create_directory_load(example_count, image_size):
    image = Image.fromarray(np.random.randint(256, size=(8, 8, 3), dtype="uint8")).resize((image_size, image_size))
    image.save(template_path := Path(scratch_directory.name, ".first.jpg"))
    for index in range(example_count):
        (path := Path(scratch_directory.name, str(index % 10), f"{index}.jpg")).parent.mkdir(exist_ok=True)
        path.write_bytes(template_path.read_bytes())
    return {"load": lambda: kc.data.load(scratch_directory.name)}
