"""Project-wide checks: import layering, doctests, docs, recipes, and the private APIs of dependencies."""

import ast
import doctest
import importlib
import re
import tomllib
from pathlib import Path

import keras
import pytest

import keras_capsnet as kc
from keras_capsnet import presets
from keras_capsnet.cli import arguments
from keras_capsnet.recipe import Recipe
from keras_capsnet.support import keras_graph
from keras_capsnet.tasks import TASKS

ROOT, PACKAGE = Path(__file__).parent.parent, Path(kc.__file__).parent
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if path.name != "__main__.py")
# A module may import only from its own layer and from those before it. The first pattern that matches a name counts.
LAYER_ORDER = r"""
    support migrations$|migrations.(models|model_files|legacy_presets) ops routing labels metrics losses optimizers
    schema layers callbacks preprocessing backbones presets calibration tasks(?!.\w+.evaluation) data migrations
    evaluation explain plots report tasks export recipe train tuning comparison cli
""".split()  # noqa: SIM905
# These work on class scores or generate class labels. Nothing else outside `tasks` knows a particular task.
CLASSIFICATION_TOOLS = ("explain", "plots", "data.synthetic")


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


def get_layer_index(name):
    return next(index for index, pattern in enumerate(LAYER_ORDER) if re.match(rf"({pattern})\b", name))


def find_imported_modules(path):
    """Yield the modules of the package that `path` imports, with any form of import statement."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for root, _, name in (f"{prefix}{alias.name}".partition(".") for alias in node.names):
                location = PACKAGE.joinpath(*name.split("."))
                is_module = location.is_dir() or location.with_suffix(".py").exists()
                if root == "keras_capsnet" and name != "__version__":
                    yield name if is_module else name.rpartition(".")[0]


def test_imports_follow_the_layer_order():
    for path in set(MODULES) - {PACKAGE / "__init__.py"}:
        # A task's spec imports its evaluation on first use.
        names = [name for name in find_imported_modules(path) if path.name != "spec.py" or "evaluation" not in name]
        assert [name for name in names if get_layer_index(name) > get_layer_index(get_module_name(path))] == [], path


@pytest.mark.parametrize("task", TASKS)
def test_only_the_tasks_package_depends_on_a_particular_task(task):
    for path in set(MODULES) - {PACKAGE / "__init__.py"}:
        module = get_module_name(path)
        if module == "tasks" or module.startswith(f"tasks.{task}"):
            continue
        assert not re.search(rf'(==|!=| in \(|case) ?"{task}"', path.read_text(encoding="utf-8")), path
        if task != "classification" or not module.startswith(CLASSIFICATION_TOOLS):
            assert not any(name.startswith(f"tasks.{task}") for name in find_imported_modules(path)), path


def test_doctests_pass():
    names = [
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__") for path in MODULES
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


def test_relative_links_in_docs_resolve():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("saved_models/*/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)


@pytest.mark.parametrize("path", sorted(ROOT.glob("training/recipes/**/*.toml")), ids=lambda path: path.stem)
def test_recipe_has_data_results_and_a_valid_architecture(path):
    settings, recipe = tomllib.loads(path.read_text()), Recipe.read(path)
    assert recipe.data == settings["data"] and path.with_suffix(".csv").exists()
    shape = (150, 1) if recipe.data.endswith(".npz") else (32, 32, 1)
    model = kc.CapsNet(shape, 10, preset=recipe.preset, architecture=recipe.architecture, routing=recipe.routing)
    overrides = {name: model.architecture.get_config()[name] for name in recipe.architecture}
    assert presets.get(recipe.preset).resolve_architecture(shape, 10, overrides) == model.architecture


def test_every_reader_option_is_in_the_cli_and_the_docs():
    options, page = vars(arguments.build_parser().parse_args(["train"])), (ROOT / "docs" / "data.md").read_text()
    assert [name for name in vars(kc.data.ReaderOptions()) if name not in options or f"`{name}`" not in page] == []


def test_keras_private_graph_api_is_available():
    inner = keras.layers.GRU(2, return_sequences=True)
    outer, last = keras.layers.TimeDistributed(keras.Sequential([inner])), keras.layers.Dense(1)
    assert inner in keras_graph.list_nested_layers(outer)
    assert {outer, last} <= set(keras_graph.iterate_upstream_layers(last(outer(keras.Input((2, 3, 4))) + 1)))


def test_keras_reads_metric_direction_from_its_private_attribute():
    model, early_stopping = kc.CapsNet((4,), 2), keras.callbacks.EarlyStopping("custom")
    model.compile(metrics=[kc.metrics.Accuracy(name="custom")])
    model.fit(keras.random.uniform((8, 4)), keras.ops.arange(8) % 2, callbacks=[early_stopping], verbose=0)
    assert early_stopping.monitor_op(2, 1)


def test_tensorflow_private_graph_freezing_api_is_available():
    import tensorflow as tf

    weight = tf.Variable(2.0)
    frozen_function = kc.export.converters.freeze_function(tf.function(lambda: weight * 3, input_signature=[]))
    assert not frozen_function.variables and float(tf.nest.flatten(frozen_function())[0]) == 6
