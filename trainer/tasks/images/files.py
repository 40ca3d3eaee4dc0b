"""Finds the images that a setting names: a folder for each class, or the rows of a table."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.data import hub
from trainer.data.cache import cached, digest
from trainer.data.cells import text_of
from trainer.data.files import find_files
from trainer.data.rows import Column, ColumnRequest, Row, RowSource
from trainer.data.table import Table
from trainer.errors import DataError
from trainer.tasks.images.reading import SUFFIXES
from trainer.utils.console import log
from trainer.utils.files import user_path
from trainer.utils.formatting import counted, first_few

NOTES = (".txt", ".md", ".json", ".ini", ".xmp", "")  # These may lie among images unremarked.


class FileSource(RowSource):
    """A row that is a whole file has no line."""

    def at(self, number: int) -> str:
        return self.name


def image_rows(
    spec: str | Sequence[str], key: str, columns: list[Column], header: list[str] | None
) -> Iterator[Row]:
    """A row's first value is its image's path, and its second the label if one is asked for."""
    entries = [spec] if isinstance(spec, str) else list(spec)
    files = [] if any(map(hub.names_dataset, entries)) else find_files(entries, key)
    images = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not images:
        split = {"task.train": "train", "task.val": "validation"}.get(key, "test")
        yield from _rows_of_table(Table(entries, key, split), columns, header)
        return
    if others := [str(path) for path in files if path.suffix.lower() not in (*SUFFIXES, *NOTES)]:
        log.warning(
            "%s: skipped %s without the name of an image: %s",
            key,
            counted(len(others), "file"),
            first_few(others, 3),
        )
    roots = [root for root in map(user_path, entries) if root.is_dir()]
    for path in images:
        values = [path, _class_of(path, roots)] if len(columns) > 1 else [path]
        yield Row(FileSource(str(path)), 1, values, {columns[0].name: str(path)})


def _class_of(path: Path, roots: list[Path]) -> str:
    """The folder below the one that was named. For a pattern, it is the image's own folder."""
    root = next((root for root in roots if path.is_relative_to(root)), None)
    if root is None:
        return path.absolute().parent.name
    name, *rest = path.relative_to(root).parts
    if not rest:
        raise DataError(
            f"{path} is in no class's folder. Move it into one, as {root / 'CLASS' / name}, or "
            "give a table with the columns task.image and task.label."
        )
    if name.lower() in ("train", "training") and len(rest) > 1:
        raise DataError(f"{root} holds splits, not classes. Give {root / name}.")
    return name


def _rows_of_table(table: Table, columns: list[Column], header: list[str] | None) -> Iterator[Row]:
    request = ColumnRequest(columns, header, other_columns=len(columns) == 1)
    for row in table.rows(request):
        path, cells = _path_in(row.values[0], row, columns[0].name), row.cells
        if any(isinstance(cell, bytes | dict) for cell in cells.values()):  # No answer repeats it.
            cells = {k: v.get("path") if isinstance(v, dict) else v for k, v in cells.items()}
            cells = {k: None if isinstance(v, bytes) else v for k, v in cells.items()}
        yield row._replace(values=[path, *row.values[1:]], cells=cells)
    for note in request.notes:
        log.info("%s: %s", table.key, note)


def _path_in(cell: Any, row: Row, column: str) -> Path:
    """A relative path starts at the table's folder. An image in the table is put in the cache."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if isinstance(content, bytes):

        def write(folder: Path) -> None:
            (folder / "image").write_bytes(content)

        return cached(f"image-{digest(content)}", write) / "image"
    text = text_of(cell.get("path") if isinstance(cell, dict) else cell, row, column).strip()
    if not text:
        raise DataError(f"{row.place}: {column} is empty. Name an image, or remove the row.")
    folder = Path(row.origin.name).parent
    # A table may have been made on Windows, or name a file with its accents not composed.
    spellings = [text, text.replace("\\", os.sep), *([cell] if isinstance(cell, str) else [])]
    places = [folder / user_path(each) for each in spellings]
    return next((place for place in places if place.exists()), places[0])
