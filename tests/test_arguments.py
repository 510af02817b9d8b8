"""No argument or option is silently ignored, and only user errors give exit status 2."""

from pathlib import Path

import numpy as np
import pytest
from synthetic_data import generate_glyphs, save_class_directories, save_npz

import keras_capsnet as kc
from keras_capsnet.cli import inspect
from keras_capsnet.tasks.classification.target import create_target


@pytest.mark.parametrize("model_class", [kc.CapsNet, kc.ConvNet])
def test_constructor_uses_or_rejects_each_argument(model_class):
    model = model_class((8, 8, 1), create_target(2), pixel_range=(0, 16), class_names="ab", multi_label=True)
    assert (model.reads.black_and_white, model.class_names, model.multi_label) == ((0, 16), ("a", "b"), True)
    with pytest.raises(TypeError, match="'routing_iteration'"):
        model_class((8, 8, 1), 2, routing_iteration=2)
    with pytest.raises(kc.UserError, match="pixel_range applies to images"):
        model_class((4,), 2, pixel_range=(0, 16))


def test_compile_and_fit_take_keras_positional_arguments():
    model = kc.CapsNet((4,), 2)
    model.compile(None, None, None, None, None, True, 2)
    assert model.run_eagerly and model.steps_per_execution == 2
    x, y = np.random.default_rng(0).random((8, 4)), np.arange(8) % 2
    assert model.fit(x, y, 8, 3, 0, None, 0.0, None, True, None, None, 2).epoch == [2]


@pytest.mark.parametrize("options", [{"routing": "leaky"}, {"routing_iterations": 2}, {"multi_label": True}])
def test_calibration_is_discarded_when_weights_are_loaded_with_other_settings(options, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(20, 4)), np.arange(20) % 2
    original, restored = (kc.CapsNet((4,), 2, reconstruction_weight=0, **overrides) for overrides in (options, {}))
    original.calibrate(x, y)
    original.save_weights(tmp_path / "model.weights.h5")
    restored.load_weights(tmp_path / "model.weights.h5")
    assert original.calibration and restored.calibration is None


@pytest.mark.parametrize(
    ("arguments", "recipe", "message"),
    [
        ("train data.npz --head cnn --routing em", "", 'routing has no effect with head="cnn"'),
        ("train data.npz --routing attention --routing-iterations 5", "", "which is not iterative"),
        ("train data.npz", "fine_tune_rate = 0.1", "without fine_tune"),
        ("train data.npz", 'optimizer = "adam"\n[optimizer_settings]\nkernel_rate = 2', "kernel_rate has no effect"),
        ("train table.csv", "[augmentation]\nshift = 0.2", "no effect on a table"),
        ("train mnist_sample", "test_share = 0.3", "has its own test split"),
        ("train data.npz --split-column y", "", "split_column='y' does not apply"),
        ("inspect table.csv --sheet first", "", "sheet='first' does not apply"),
        ("inspect images --kind signal", "", "kind='signal' does not apply"),
        ("compare data.npz --seeds 4", "", "seeds has no effect"),
        ("compare data.npz", "test_share = 0.3", "no effect on a comparison"),
    ],
)
def test_option_without_effect_is_rejected(arguments, recipe, message, run_cli, tmp_path):
    save_npz("data.npz")
    save_class_directories(tmp_path / "images", *generate_glyphs(8, 2, (8, 8, 1)), "ab")
    Path("table.csv").write_text("mass,label\n" + "".join(f"{row * 7 % 20}.5,{row % 2}\n" for row in range(20)))
    Path("recipe.toml").write_text(recipe)
    status, _, stderr = run_cli(*arguments.split(), "--recipe", "recipe.toml")
    assert status == 2 and message in stderr and not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "recipe", "message"),
    [
        ("infinite.csv", "", "holds 'inf'"),
        ("infinite.csv", "separator = '\"'", "no quote"),
        ("bytes.npz", "", "not UTF-8"),
        ("rows.npz", "", "has rows of <U1 labels"),
        ("data.npz", "seed = 99999999999", "seed must be"),
        ("data.npz", "[architecture]\njitter = [1]", "jitter must be"),
        ("data.npz", "[architecture]\npool_size = [2]", "pool is invalid"),
        ("data.npz", "epochs = ", "In the recipe"),
    ],
)
def test_input_rejected_by_a_library_is_a_user_error(arguments, recipe, message, run_cli):
    x, _ = generate_glyphs(4, 2, (8, 8, 1))
    save_npz("data.npz")
    np.savez("bytes.npz", x=x, y=[b"\xff"] * 4)
    np.savez("rows.npz", x=x, y=[["a", "b"]] * 4)
    Path("infinite.csv").write_text("mass,label\ninf,0\n2,1\n")
    Path("recipe.toml").write_text(recipe)
    status, _, stderr = run_cli("train", arguments, "--recipe", "recipe.toml")
    assert status == 2 and message in stderr


def test_internal_value_error_keeps_its_traceback(run_cli, monkeypatch):
    monkeypatch.setattr(inspect, "run_command", lambda options: int("a defect"))
    with pytest.raises(ValueError, match="a defect"):
        run_cli("inspect", "data.npz")
