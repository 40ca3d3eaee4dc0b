"""Parquet, Arrow and Hugging Face data sets, whose numbered classes are read by their names."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.data.rows import ColumnRequest, Row, RowSource
from trainer.errors import DataError

ROWS_PER_BATCH = 1024
ARROW_SUFFIXES = (".arrow", ".feather")
FROM_MEMORY = b"trainer.from_memory"  # This key in a schema's metadata marks a snapshot.
FILE_MAGIC, END_OF_STREAM = b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0"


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
            yield from _rows(batches, RowSource(str(path), "row"), wanted, _class_names(schema))
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{path} is damaged or not a Parquet file ({error}). Export or copy it again."
        ) from None


def read_arrow(path: Path, request: ColumnRequest) -> Iterator[Row]:
    """Reads what `save_to_disk` and Feather write, and the snapshots of tables in memory."""
    import pyarrow as pa

    try:
        with pa.OSFile(str(path)) as file:
            schema, whole = _open_arrow(file)
            origin, first = RowSource(str(path), "row"), 1
            if FROM_MEMORY in (schema.metadata or {}):  # Its rows are numbered as `iloc` does.
                origin, first = RowSource(path.stem, "position"), 0
            request.note_own_names(origin.name)
            wanted, columns = _columns(schema.names, origin.name, request)
            fields = [number for number, name in enumerate(schema.names) if name in columns]
            batches = (piece for batch in whole for piece in _checked_pieces(batch.select(fields)))
            nested = {field.name: field.type for field in schema if _holds_json(field.type)}
            yield from _rows(batches, origin, wanted, _class_names(schema), nested, first)
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{path} is damaged or not an Arrow file ({error}). Save or copy it again."
        ) from None


def _open_arrow(file: Any) -> tuple[Any, Iterator[Any]]:
    import pyarrow as pa

    if file.read_at(len(FILE_MAGIC), 0) == FILE_MAGIC:
        indexed = pa.ipc.open_file(file)
        return indexed.schema, map(indexed.get_batch, range(indexed.num_record_batches))
    # Arrow itself takes a stream that was cut between two batches for a whole one.
    size = len(END_OF_STREAM)
    if file.read_at(size, max(0, file.size() - size)) != END_OF_STREAM:
        raise OSError("its end is missing")
    file.seek(0)
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def _checked_pieces(batch: Any) -> Iterator[Any]:
    batch.validate(full=True)  # Damaged offsets would otherwise crash the process.
    return (batch.slice(at, ROWS_PER_BATCH) for at in range(0, len(batch), ROWS_PER_BATCH))


def _holds_json(kind: Any) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return getattr(kind, "extension_name", "") == "arrow.json" or any(map(_holds_json, inner))


def _json_decoded(value: Any, kind: Any) -> Any:
    """Values of Arrow's JSON type arrive as text, also inside lists and dicts."""
    if isinstance(value, dict):
        return {name: _json_decoded(each, kind.field(name).type) for name, each in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_json_decoded(each, kind.value_type) for each in value]
    if isinstance(value, str) and _holds_json(kind):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def read_dataset(dataset: Any, name: str, request: ColumnRequest) -> Iterator[Row]:
    wanted, columns = _columns(dataset.column_names, name, request)
    batches = dataset.select_columns(columns).with_format("arrow").iter(ROWS_PER_BATCH)
    classes = _class_names(dataset.features.arrow_schema)
    return _rows(batches, RowSource(name, "row"), wanted, classes)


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
    batches: Iterable[Any],
    origin: RowSource,
    wanted: list[str],
    classes: dict[str, dict[int, str]],
    json_types: dict[str, Any] | None = None,
    first: int = 1,
) -> Iterator[Row]:
    records = (cells for batch in batches for cells in batch.to_pylist())
    for number, cells in enumerate(records, start=first):
        for column, kind in (json_types or {}).items():
            if column in cells:
                cells[column] = _json_decoded(cells[column], kind)
        for column in classes.keys() & cells.keys():
            # -1 means that the row has no label.
            name_of, cell = classes[column].get, cells[column]
            cells[column] = list(map(name_of, cell)) if isinstance(cell, list) else name_of(cell)
        yield Row(origin, number, [cells[column] for column in wanted], cells)
