"""The argument parser of all commands. It does not import TensorFlow, so that --help is fast."""

import argparse
import functools
from pathlib import Path
from typing import NoReturn

from keras_capsnet import __version__

_DATA_HELP = "a directory, an archive, a table, a file of arrays, or a tensorflow-datasets name"


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(prog="keras-capsnet", description="Train, tune, inspect and export capsule networks.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, has_model: bool = False) -> argparse.ArgumentParser:
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if has_model:
            subparser.add_argument("model", type=Path, metavar="MODEL", help="a .keras file or a run directory")
        return subparser

    inspect = add_command("inspect", "summarize a dataset as train would read it: inputs, labels, groups and splits")
    _add_data_arguments(inspect, is_optional=False)
    _add_recipe_arguments(inspect)
    inspect.add_argument("--out", type=Path, metavar="DIR", help="also save the summary and a grid of examples in DIR")

    train = add_command("train", "train a model and export it; repeat the command to resume an interrupted run")
    _add_training_arguments(train)
    train.add_argument(
        "--export",
        type=Path,
        metavar="DIR",
        help="base directory of the SavedModel versions (default: OUT/saved_model)",
    )

    tune = add_command("tune", "search the number of routing iterations and other hyperparameters")
    _add_training_arguments(tune)
    tune.add_argument(
        "--search",
        action="append",
        default=[],
        metavar="NAME[=A,B]",
        help="any recipe setting and its values, such as batch_size=16,32 or augmentation.zoom=0,0.1; repeatable. "
        "These have default values: routing_iterations (always searched, unless fixed to one value), capsule_dim, "
        "primary_dim, reconstruction_weight, learning_rate, routing",
    )
    tune.add_argument("--method", choices=("grid", "random", "bayesian", "hyperband"), default="grid")
    tune.add_argument(
        "--max-trials", type=int, metavar="N", help="configurations to try (default: 10; all for grid and hyperband)"
    )
    tune.add_argument("--seeds", type=int, default=3, metavar="N", help="runs per configuration (default: 3)")

    compare = add_command("compare", "cross-validate a capsule network against a CNN and a linear baseline")
    _add_training_arguments(compare, has_head_option=False)
    compare.add_argument("--folds", type=int, default=5, metavar="N", help="cross-validation folds (default: 5)")
    compare.add_argument(
        "--seeds", type=int, metavar="N", help="runs per model on a predefined test split (default: 3)"
    )
    compare.add_argument(
        "--models", nargs="+", metavar="M", help="presets, cnn, baseline (default: one of each that applies)"
    )

    evaluate = add_command("evaluate", "compute the task's metrics, with confidence intervals", has_model=True)
    _add_data_arguments(evaluate, is_optional=False)
    evaluate.add_argument(
        "--group", metavar="G", help="independent unit of the confidence intervals (default: the model's groups)"
    )
    evaluate.add_argument("--predictions", type=Path, metavar="FILE.csv", help="write a row for each example or object")
    predict = add_command("predict", "predict the labels of files", has_model=True)
    predict.add_argument("paths", nargs="+", metavar="PATH", help=f"one input, such as an image; or {_DATA_HELP}")
    _add_reader_arguments(predict)
    predict.add_argument("--out", type=Path, metavar="DIR", help="also save each frame with its detections drawn")
    for subparser in (evaluate, predict):
        subparser.add_argument("--json", action="store_true", help="print JSON")

    explain = add_command(
        "explain", "write an HTML report of a model's metrics, errors and explanations", has_model=True
    )
    _add_data_arguments(explain, is_optional=True, default="the data of the model's run, or the bundled MNIST sample")
    explain.add_argument("--out", type=Path, required=True, metavar="FILE.html")
    for subparser in (evaluate, explain):
        subparser.add_argument("--include-seen", action="store_true", help="also evaluate examples seen in training")

    export = add_command("export", "export a model for TF Serving, LiteRT or ONNX Runtime", has_model=True)
    export.add_argument("directory", type=Path, metavar="DIR")
    export.add_argument("--format", choices=("saved_model", "litert", "onnx"), default="saved_model")
    for subparser in (train, tune, compare, evaluate, predict, explain, export):
        subparser.add_argument(
            "--known-threshold",
            type=float,
            metavar="P",
            help="familiarity below which an input is not known (default: the model's, or 0.01 for a new one)",
        )
    return parser


def _add_data_arguments(
    parser: argparse.ArgumentParser, is_optional: bool, default: str = "the bundled MNIST sample"
) -> None:
    help_text = f"{_DATA_HELP} (default: {default})" if is_optional else _DATA_HELP
    parser.add_argument("data", nargs="?" if is_optional else None, metavar="DATA", help=help_text)
    _add_reader_arguments(parser)


def _add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reader options", 'Each overrides automatic detection; "" means none.').add_argument
    add_flag = functools.partial(add, action="store_const", const=True)
    add("--data-dir", metavar="DIR", help="data directory of tensorflow-datasets")
    add("--label-column", metavar="NAME", help="label column of a table, or several columns as cat,dog")
    add("--columns", nargs="+", metavar="NAME", help="input columns of a table, or input arrays of a file")
    add("--ignore-columns", nargs="+", metavar="NAME", help="columns that are no inputs")
    add("--categorical-columns", nargs="+", metavar="NAME", help="columns whose numbers are categories")
    add("--file-column", metavar="NAME", help="column with the paths of the input files")
    add("--split-column", metavar="NAME", help="column with the values train, validation and test")
    add("--header", type=int, metavar="LINE", help="line number of a table's header, or 0 for none")
    add("--separator", metavar="CHARACTER", help="field delimiter of a table")
    add("--decimal", choices=(".", ","), metavar="MARK", help="decimal mark of a table: . or ,")
    add("--sheet", metavar="NAME", help="worksheet of an Excel workbook")
    add("--layout", choices=("classes", "splits"), help="what the top-level directories represent")
    add("--transpose", action=argparse.BooleanOptionalAction, help="swap the rows and columns of the images")
    add("--full-depth", action=argparse.BooleanOptionalAction, help="keep all bits and bands of images (default: yes)")
    add("--strict", action=argparse.BooleanOptionalAction, help="reject ambiguous quotes and points (default: yes)")
    add("--backgrounds", metavar="DIR", help="images of empty scenes, on which to compose templates")
    add("--template-scale", type=float, metavar="S", help="size of a part in the frames, relative to its template")
    add_flag("--keep-masks", help="read segmentation masks as examples too")
    add_flag("--literal-labels", help="treat every distinct label as a class, however rare")


def _add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--recipe", type=Path, metavar="FILE", help="a TOML file of settings, which other options override")
    add("--task", metavar="NAME", help="classification, regression or detection; or overlapping or affine images")
    add("--group", metavar="G", help="groups to keep within one split: a column, or a regular expression like 'S\\d+'")
    add("--kind", choices=("table", "signal", "image", "volume"), help="modality of arrays and numeric rows")
    add("--input-shape", type=_parse_shape, metavar="HxWxC", help="shape to resize images or reshape arrays to")
    add("--multi-label", action="store_const", const=True, help="allow multiple labels per example, as cat;dog")


def _add_training_arguments(parser: argparse.ArgumentParser, has_head_option: bool = True) -> None:
    _add_data_arguments(parser, is_optional=True)
    _add_recipe_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="run directory (default: runs/<data>)")
    add("--preset", metavar="NAME", help="compact (default), pose, paper, efficient or deep")
    if has_head_option:
        add("--head", choices=("capsules", "cnn"), help="cnn trains the same stem without capsules")
    add("--routing", metavar="NAME", help="dynamic, leaky, attention, em or place (default: the preset's)")
    add("--epochs", type=int, metavar="N", help="default: up to 200, depending on the number of examples")
    add("--backbone", metavar="NAME", help="a KerasHub preset, such as hf://timm/resnet18.a1_in1k, or a .keras file")
    add("--fine-tune", type=int, metavar="EPOCHS", help="further epochs with the backbone unfrozen")
    add("--batch-size", type=int, metavar="N")
    add("--routing-iterations", type=int, metavar="N", help="default: 3")
    add("--seed", type=int, metavar="N", help="default: 0")
    add("--calibrate", action=argparse.BooleanOptionalAction, help="calibrate on the validation split (default: yes)")
    add("--balanced", action="store_const", const=True, help="weight the examples by inverse class frequency")


def _parse_shape(text: str) -> list[int]:
    sizes = text.lower().replace(",", "x").split("x")
    if not all(size.isdecimal() for size in sizes):
        raise argparse.ArgumentTypeError(f"expected a shape such as 64x96x3; received {text!r}")
    return list(map(int, sizes))
