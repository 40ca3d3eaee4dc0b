"""The rows behind a setting such as task.train, whatever their format."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.data import hub
from trainer.data.files import SourceFiles, find_files, warn_of_repeats
from trainer.data.formats import compressed
from trainer.data.formats.arrow import ARROW_SUFFIXES, read_arrow, read_dataset, read_parquet
from trainer.data.formats.conll import is_conll, read_conll
from trainer.data.formats.delimited import looks_like_table, read_delimited
from trainer.data.formats.documents import format_of_document, starts_as_json
from trainer.data.formats.json_rows import read_json
from trainer.data.formats.labelled_lines import has_labelled_lines, read_labelled_lines
from trainer.data.formats.plain import read_plain
from trainer.data.formats.text import open_text
from trainer.data.formats.workbook import read_workbook
from trainer.data.rows import ColumnRequest, Row
from trainer.errors import DataError

FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    **dict.fromkeys(ARROW_SUFFIXES, "arrow"),
}
UNREADABLE = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".bz2", ".xz", ".7z", ".tar"}
UNREADABLE |= {".tgz", ".pkl", ".pickle", ".pdf", ".doc", ".docx"}
# Among this many files, small ones share a part, since each part is a folder in the cache.
MANY_FILES, SMALL_FILE_BYTES = 100, 1 << 20


def format_of(path: Path) -> str:
    is_compressed = path.suffix.lower() in compressed.SUFFIXES
    suffix = Path(path.stem if is_compressed else path.name).suffix.lower()
    kind = FORMATS.get(suffix, "text")
    if suffix in UNREADABLE or (kind in ("parquet", "arrow", "xlsx") and is_compressed):
        raise DataError(
            f"{path}: {path.suffix} files of this kind cannot be read. Unpack it, or save it as "
            "CSV, TSV, JSON Lines, JSON, Parquet, .xlsx or plain text."
        )
    return kind


class Table:
    """Files, folders, globs and Hub data sets, read one after another in constant memory."""

    def __init__(self, spec: str | Sequence[str], key: str, hub_split: str = "train") -> None:
        self.key = key
        entries = [spec] if isinstance(spec, str) else list(spec)
        remote = [entry for entry in entries if hub.names_dataset(entry)]
        local = [entry for entry in entries if entry not in remote]
        self.files = find_files(local, key) if local or not remote else []
        self._sources, self._file_count = SourceFiles(self.files), len(self.files)
        warn_of_repeats([entry for entry in remote if remote.count(entry) > 1], key)
        self.formats = [format_of(path) for path in self.files]
        self.datasets: dict[str, Any] = {
            entry: hub.load_dataset(entry, key, hub_split) for entry in remote
        }

    @cached_property
    def identity(self) -> list[str]:
        """Changes whenever the rows may have."""
        remote = [dataset._fingerprint for dataset in self.datasets.values()]
        return [self._sources.checksum(), *self.formats, *remote]

    def size(self) -> int:
        """In bytes, as it is stored."""
        return sum(self._sources.sizes()) + sum(each.data.nbytes for each in self.datasets.values())

    def parts(self) -> list["Table"]:
        """Tables that give these rows in turn. A file that is added or edited changes few."""
        groups: list[list[int]] = [[]]
        checksums, sizes = self._sources.checksums().values(), self._sources.sizes()
        for number, (checksum, size) in enumerate(zip(checksums, sizes, strict=True)):
            if len(self.files) <= MANY_FILES or size >= SMALL_FILE_BYTES:
                groups += [[number], []]
                continue
            groups[-1].append(number)
            # The content decides where a group ends, so that a new file shifts no other group.
            if int.from_bytes(checksum) % SMALL_FILE_BYTES < size:
                groups.append([])
        local = [self._part(numbers, []) for numbers in groups if numbers]
        return local + [self._part([], [name]) for name in self.datasets]

    def _part(self, numbers: list[int], names: list[str]) -> "Table":
        part = copy.copy(self)
        vars(part).pop("identity", None)
        part.files = [self.files[number] for number in numbers]
        part.formats = [self.formats[number] for number in numbers]
        part.datasets = {name: self.datasets[name] for name in names}
        part._sources = self._sources.some(part.files)
        return part

    def rows(self, request: ColumnRequest) -> Iterator[Row]:
        with self._sources.unchanged():
            for path, kind in zip(self.files, self.formats, strict=True):
                rows = _read(path, kind, request)
                yield from _not_empty(rows, str(path), request, self._file_count)
        for name, dataset in self.datasets.items():
            request.note_own_names(name)
            yield from _not_empty(read_dataset(dataset, name, request), name, request, 1)


def _read(path: Path, kind: str, request: ColumnRequest) -> Iterator[Row]:
    if kind in ("text", "tsv") and is_conll(path, request):
        return read_conll(path, request)
    if kind in ("text", "csv", "tsv") and has_labelled_lines(path, request):
        return read_labelled_lines(path, request)
    if kind == "text":
        kind = _format_of_text(path, request)
    if kind in ("json", "parquet"):
        request.note_own_names(str(path))
    match kind:
        case "csv" | "tsv":
            return read_delimited(path, request, "," if kind == "csv" else "\t")
        case "json":
            return read_json(path, request)
        case "parquet":
            return read_parquet(path, request)
        case "arrow":
            return read_arrow(path, request)
        case "xlsx":
            return read_workbook(path, request)
    return read_plain(path, request)


def _format_of_text(path: Path, request: ColumnRequest) -> str:
    """Tables also come as .txt, which is what Excel calls its tab-separated files."""
    if request.documents:
        return "tsv" if request.header else format_of_document(path, request)
    with open_text(path) as file:
        if starts_as_json(file.read(100)):
            return "json"
    is_table = len(request.columns) > 1 or looks_like_table(path, request)
    return "tsv" if is_table else "text"


def _not_empty(rows: Iterator[Row], name: str, request: ColumnRequest, files: int) -> Iterator[Row]:
    if first := next(rows, None):
        yield first
        yield from rows
    elif request.documents and files > 1:  # A folder of source code may have an empty __init__.py.
        request.note("skipped empty files")
    else:
        raise DataError(f"{name} is empty: it has no rows. Export it again, or leave it out.")
