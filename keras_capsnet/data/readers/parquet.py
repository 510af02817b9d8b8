"""Conversion of Parquet files to data frames of scalars."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from keras_capsnet.support import memory
from keras_capsnet.support.errors import UserError, raise_as_user_error


def iterate_parquet(path: Path, chunk_size: int | None) -> Iterator[tuple[pd.DataFrame, list[bytes] | None]]:
    """Yield the rows, numbered from 1, and their encoded images if a column holds any."""
    import pyarrow
    import pyarrow.parquet

    with raise_as_user_error(f"{path} is corrupt, truncated or not a Parquet file", pyarrow.ArrowException, OSError):
        file, start = pyarrow.parquet.ParquetFile(path), 1
        if chunk_size is None:
            byte_count = max(3 * path.stat().st_size, 24 * file.metadata.num_rows * file.metadata.num_columns)
            memory.require_capacity(byte_count, f"Reading {path}", "Split it into smaller files.")
        for batch in file.iter_batches(chunk_size) if chunk_size else [file.read()]:
            cells, images = _convert_columns(batch.to_pandas(ignore_metadata=True), path)
            yield cells.set_axis(range(start, start + len(cells))), images
            start += len(cells)


def _convert_columns(table: pd.DataFrame, path: Path) -> tuple[pd.DataFrame, list[bytes] | None]:
    """Expand a column of lists to numbered columns, and take out one of bytes or of Hugging Face's image records."""
    parts, images = [table.iloc[:, :0]], None
    for name, cells in table.loc[:, ~table.columns.str.startswith("__index_level_")].items():
        first: Any = cells.dropna().iloc[0] if cells.dtype == object and cells.count() else None
        if isinstance(first, bytes) or (isinstance(first, dict) and first.get("bytes")):
            if images is not None:
                raise UserError(f"{path} has a second column of files, {name!r}. Keep one.")
            images = [(cell["bytes"] if isinstance(cell, dict) else cell) or b"" for cell in cells]
        elif getattr(first, "ndim", 0) and first.dtype.kind in "biuf":
            parts.append(pd.DataFrame([() if cell is None else cell for cell in cells]).add_prefix(f"{name} "))
        elif getattr(first, "ndim", 0) and any(getattr(item, "ndim", 0) for item in first):
            raise UserError(f"In {path}, the column {name!r} holds nested lists. Flatten them, and set input_shape.")
        else:
            parts.append(cells.map(";".join, na_action="ignore") if getattr(first, "ndim", 0) else cells)
    return pd.concat(parts, axis=1), images
