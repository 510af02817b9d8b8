"""The options that control how a source is read."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from keras_capsnet.schema.inputs import MODALITY_RANKS
from keras_capsnet.support import arguments
from keras_capsnet.support.errors import UserError

LAYOUTS = ("classes", "splits")
_STRING_OPTIONS = (
    "data_dir",
    "label_column",
    "file_column",
    "split_column",
    "group",
    "sheet",
    "separator",
    "backgrounds",
)
_LIST_OPTIONS = ("columns", "ignore_columns", "categorical_columns")
_CHOICES = {"kind": MODALITY_RANKS, "layout": LAYOUTS, "decimal": (".", ",")}
_BOOLEAN_OPTIONS = ("transpose", "multi_label", "literal_labels", "keep_masks", "full_depth", "strict")


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """Overrides for schema inference. `load` accepts each one as a keyword argument.

    An option that is None, the default unless stated, is inferred from the data. For a column or for `group`, the
    empty string means that there is none.

    Args:
        data_dir: The data directory of tensorflow-datasets.
        kind: The modality of arrays and numeric rows: "table", "signal", "image" or "volume".
        input_shape: The shape of one input. Image files are resized to it, and arrays are reshaped or transposed.
        transpose: Whether images are stored with height and width swapped, as in EMNIST.
        label_column: The label column of a table, or its one-hot columns separated by commas, as in "cat,dog".
            For a file of arrays, the name of the labels.
        multi_label: Whether an example can have several labels, written in a table as `cat;dog`. Defaults to False.
        literal_labels: Whether every distinct label is a class, regardless of its frequency and content. Defaults to
            False.
        columns: The input columns of a table. Beside a column of files they are a second input, named "columns". For
            a file of arrays or of one signal, the names of its input array or channels.
        ignore_columns: The columns that are no inputs. If set, even to an empty list, every other column that
            could be a row index or a copy of the labels is an input.
        categorical_columns: The columns whose values are categories even if they are numbers.
        file_column: The column of a table that holds the names of the input files.
        split_column: The column of a table that assigns its rows to the train, validation and test splits.
        group: The key of examples that must stay in one split: a column or array name, or a regular expression whose
            first match in a file path or row identifier is the group.
        header: The 1-based line number of a table's header, or 0 if it has none.
        separator: The delimiter between the cells of a table.
        decimal: The decimal mark of a table, "." or ",". The other one then marks thousands.
        sheet: The name of a worksheet.
        layout: Whether the top-level directories are "classes" or "splits".
        keep_masks: Whether to treat segmentation masks as examples. Defaults to False.
        full_depth: If False, images are read in 8-bit color or 11-bit gray, and a TIFF's fourth band is its opacity.
        strict: If False, the quotes, points and label notation of a CSV file are taken as pandas parses them.
        backgrounds: For templates, a directory of images of empty scenes, on which half of the scenes are composed.
        template_scale: For templates, the typical size of a part in a frame divided by that in its photograph.
            Defaults to 1.

    Raises:
        UserError: If an option has an invalid type or value.
    """

    data_dir: str | None = None
    kind: str | None = None
    input_shape: list[int] | None = None
    transpose: bool | None = None
    label_column: str | None = None
    multi_label: bool = False
    literal_labels: bool = False
    columns: list[str] | None = None
    ignore_columns: list[str] | None = None
    categorical_columns: list[str] | None = None
    file_column: str | None = None
    split_column: str | None = None
    group: str | None = None
    header: int | None = None
    separator: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    layout: str | None = None
    keep_masks: bool = False
    full_depth: bool | None = None
    strict: bool | None = None
    backgrounds: str | None = None
    template_scale: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.get_set_options().items():
            if name in _STRING_OPTIONS and not isinstance(value, str):
                raise UserError(f"{name} must be a string, in quotes; received {value!r}.")
            if name in _BOOLEAN_OPTIONS:
                arguments.validate_boolean(name, value)
            if name == "template_scale":
                arguments.validate_number(name, value, 0.001, 100)
            if name in _CHOICES:
                arguments.validate_choice(name, value, _CHOICES[name])
            if name in _LIST_OPTIONS and not (
                isinstance(value, list | tuple) and {*map(type, value)} <= {str} and (value or name != "columns")
            ):
                raise UserError(f"{name} must be a list of names; received {value!r}.")
            if name == "separator" and (len(value) != 1 or value in '"\r\n'):
                raise UserError(f"separator must be one character, with no quote or line break; received {value!r}.")
        arguments.validate_integer("header", self.header or 0, min_value=0)
        if self.input_shape is not None:
            arguments.validate_integers("input_shape", self.input_shape)

    def get_set_options(self) -> dict[str, Any]:
        """Return the reader options that are not None, by name."""
        names = (field.name for field in dataclasses.fields(ReaderOptions))
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def copy_options(self, **overrides: Any) -> ReaderOptions:
        """Return the reader options with `overrides` applied, without the fields that a subclass adds."""
        return ReaderOptions(**{**self.get_set_options(), **overrides})
