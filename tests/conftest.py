"""Environment variables and fixtures that all tests share."""

import os
import warnings
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"  # otherwise TensorFlow's file system queries a cloud metadata server
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # the tolerances assume full float32 precision, also on a GPU
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent.parent / ".test_cache")  # for compiled kernels
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import hypothesis
import keras
import pytest
from synthetic_data import generate_glyphs

import keras_capsnet as kc

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=12)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fixed_seed():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def trained_model():
    """A small classifier trained on three classes of 16×16 RGB images. Tests must not modify it."""
    keras.utils.set_random_seed(0)
    model = kc.CapsNet((16, 16, 3), 3, class_names=["=1+1", "<script>", "$x^$ 猫"])
    model.compile()
    model.fit(*generate_glyphs(480, 3, (16, 16, 3)), epochs=4, verbose=0)
    return model


@pytest.fixture
def empty_working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory, and suppress the warnings about skipped files and columns."""
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipped")
        yield


@pytest.fixture
def run_cli(capsys, tmp_path, monkeypatch):
    """A function that runs `keras-capsnet` in-process in a temporary directory: (exit status, stdout, stderr)."""
    from keras_capsnet import cli

    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        capsys.readouterr()
        status = cli.main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run_main
