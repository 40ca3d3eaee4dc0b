"""Turns what the user typed into files, and identifies files by their content."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from trainer.errors import DataError, did_you_mean
from trainer.utils.files import file_checksum


def find_files(spec: str | Sequence[str], key: str) -> list[Path]:
    """The files that a path, folder, glob or list of them names. `key` is the setting it came from.

    A list keeps its order, each folder or glob is sorted, and no file appears twice.
    """
    entries = [spec] if isinstance(spec, str) else list(spec)
    if not entries or not all(entry.strip() for entry in entries):
        raise DataError(f"{key} is empty. Give a file, a folder or a pattern such as data/*.csv.")
    found: dict[Path, Path] = {}
    for entry in entries:
        try:
            for path in _expand(entry, key):
                found.setdefault(path.resolve(), path)
        except OSError as error:
            raise DataError(f"{key}: {entry} cannot be read: {error.strerror}.") from None
    return list(found.values())


def checksum(paths: Iterable[Path]) -> str:
    """A checksum of the files' contents in this order, whatever their names and places."""
    total = xxhash.xxh3_128()
    for path in paths:
        try:
            total.update(file_checksum(path))
        except OSError as error:
            raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    return total.hexdigest()


def _expand(entry: str, key: str) -> list[Path]:
    # Unlike Path.expanduser, this leaves a name such as ~notes.txt alone.
    path = Path(os.path.expanduser(entry))  # noqa: PTH111
    if path.exists():
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(_pattern(path), recursive=True)]  # noqa: PTH207
    files = sorted({file for match in matches for file in _files_in(match)})
    if files:
        return files
    if path.is_dir():
        raise DataError(f"{key}: the folder {entry} holds no files.")
    if any(sign in entry for sign in "*?"):
        raise DataError(f"{key}: no file matches {entry}.{_suggestion(path)}")
    raise DataError(f"{key}: {entry} does not exist.{_suggestion(path)}")


def _pattern(path: Path) -> str:
    """The folders that exist are taken literally, even if they have brackets in their names."""
    base = next((parent for parent in path.parents if parent.is_dir()), Path())
    return str(Path(glob.escape(str(base))) / path.relative_to(base))


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        # ~$ starts the lock file that Office keeps beside an open document.
        is_hidden = child.name.startswith((".", "~$")) or child.name in ("__MACOSX", "Thumbs.db")
        leads_back = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
        if not is_hidden and not leads_back:
            yield from _files_in(child)


def _suggestion(path: Path) -> str:
    """Corrects the first part of the path that does not exist."""
    base = next((parent for parent in path.parents if parent.is_dir()), Path())
    wrong, *rest = path.relative_to(base).parts
    close = [child for child in base.iterdir() if did_you_mean(wrong, [child.name])]
    if close:
        return did_you_mean(str(path), [str(child.joinpath(*rest)) for child in close])
    return "" if path.is_absolute() else f" Relative paths start from {Path.cwd()}."
