"""Parquet files and Hugging Face data sets, whose numbered classes are read by their names."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.data.rows import ColumnRequest, Row, RowSource
from trainer.errors import DataError

ROWS_PER_BATCH = 1024


def read_parquet(path: Path, request: ColumnRequest) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            # Without a buffer, a whole row group is read into memory at once.
            parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            schema = parquet.schema_arrow
            wanted, columns = _columns(schema.names, str(path), request)
            batches = parquet.iter_batches(ROWS_PER_BATCH, columns=columns)
            yield from _rows(batches, str(path), wanted, _class_names(schema))
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{path} is damaged or not a Parquet file ({error}). Export or copy it again."
        ) from None


def read_dataset(dataset: Any, name: str, request: ColumnRequest) -> Iterator[Row]:
    wanted, columns = _columns(dataset.column_names, name, request)
    batches = dataset.select_columns(columns).with_format("arrow").iter(ROWS_PER_BATCH)
    return _rows(batches, name, wanted, _class_names(dataset.features.arrow_schema))


def _columns(names: list[str], place: str, request: ColumnRequest) -> tuple[list[str], list[str]]:
    """The wanted columns under their real names, and all the columns to load."""
    wanted = [names[position] for position in request.positions(names, place)]
    return wanted, names if request.other_columns or request.all_cells else wanted


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        inner = feature.get("feature", feature) if isinstance(feature, dict) else None  # A list's.
        if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
            names[column] = dict(enumerate(inner["names"]))
    return names


def _rows(
    batches: Iterable[Any], name: str, wanted: list[str], classes: dict[str, dict[int, str]]
) -> Iterator[Row]:
    origin = RowSource(name, "row")
    records = (cells for batch in batches for cells in batch.to_pylist())
    for number, cells in enumerate(records, start=1):
        for column in classes.keys() & cells.keys():
            # -1 means that the row has no label.
            name_of, cell = classes[column].get, cells[column]
            cells[column] = list(map(name_of, cell)) if isinstance(cell, list) else name_of(cell)
        yield Row(origin, number, [cells[column] for column in wanted], cells)
