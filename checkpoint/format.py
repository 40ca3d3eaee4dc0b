"""One checkpoint folder: its files, its manifest, and reading it back. See docs/resume.md."""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from io import BufferedReader
from pathlib import Path
from typing import Any

import xxhash
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from trainer.checkpoint.encoding import Encoded, decode
from trainer.errors import CheckpointError, DamagedCheckpoint
from trainer.utils.files import file_checksum, staged_write, sync

FORMAT_VERSION = 2
MANIFEST = "manifest.json"

FileChecksums = dict[str, dict[str, Any]]  # It maps a file's name to its size and checksum.


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def list_checkpoints(parent: Path) -> dict[int, Path]:
    """The checkpoint folders in `parent` by step, oldest first, whether whole or not."""
    entries = parent.iterdir() if parent.is_dir() else ()
    found = {int(p.name[5:]): p for p in entries if re.fullmatch(r"step-\d{8,}", p.name)}
    return dict(sorted(found.items()))


def write_part(folder: Path, name: str, part: Encoded, rank: int) -> FileChecksums:
    """Writes what this rank has of one part: its shards and, on rank 0, everything else."""
    written = []
    shards = {key: part.tensors[key] for key in part.offsets}
    if shards:
        written.append(folder / f"{name}.shard-{rank:05d}.safetensors")
        save_file(shards, written[-1], metadata={"offsets": json.dumps(part.offsets)})
    if rank == 0:
        written.append(folder / f"{name}.json")
        written[-1].write_text(json.dumps(part.tree, allow_nan=False), encoding="ascii")
        if whole := {key: tensor for key, tensor in part.tensors.items() if key not in shards}:
            written.append(folder / f"{name}.safetensors")
            save_file(whole, written[-1], metadata={"format": "pt"})
    for path in written:
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors would leave its files private.
        sync(path)
    return {path.name: _describe_file(path) for path in written}


def write_manifest(folder: Path, step: int, best_step: int | None, files: FileChecksums) -> None:
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "best_step": best_step,
        "libraries": library_versions(),
        "files": files,
    }
    manifest["checksum"] = _checksum_of_manifest(manifest)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="ascii")
    sync(folder / MANIFEST)
    sync(folder)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder in which every file has been checked against the manifest."""

    path: Path
    step: int
    best_step: int | None
    files: tuple[str, ...]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        manifest = read_manifest(path)
        for name, expected in manifest["files"].items():
            check_file(path, name, expected)
        return cls(path, manifest["step"], manifest["best_step"], tuple(manifest["files"]))

    @property
    def parts(self) -> list[str]:
        return [name.removesuffix(".json") for name in self.files if name.endswith(".json")]

    def libraries(self) -> dict[str, str]:
        """The versions that it was saved with."""
        return dict(read_manifest(self.path)["libraries"])

    def read(self, part: str, place: Callable[[str, Tensor], Tensor] | None = None) -> Any:
        """One part, with whole tensors on the CPU.

        `place(key, tensor)` sees each tensor as it is read and returns what to keep, so that a
        process which keeps one shard never holds more than one whole tensor.
        """
        tree = json.loads(self._json(f"{part}.json"))
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(self._tensors(name))
                for name in self.files
                if name.startswith(f"{part}.") and name.endswith(".safetensors")
            }
            whole: Any = files.pop(f"{part}.safetensors", None)
            shards = [(file, json.loads(file.metadata()["offsets"])) for file in files.values()]
            tensors: dict[str, Tensor] = {}

            def read_tensor(key: str, shape: list[int] | None) -> Tensor:
                if key not in tensors:
                    # It is copied, as mapped memory is aligned differently, which changes rounding.
                    if shape is None:
                        tensor = whole.get_tensor(key).clone()
                    else:
                        tensor = _join(shards, key, shape)
                    tensors[key] = place(key, tensor) if place else tensor
                return tensors[key]

            return decode(tree, read_tensor)

    def copy_to(self, parent: Path) -> None:
        with staged_write(parent / folder_name(self.step), folder=True) as staging:
            shutil.copytree(self.path, staging, copy_function=shutil.copyfile, dirs_exist_ok=True)
            staging.chmod(parent.stat().st_mode)  # The source may be read-only.

    def _json(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def _tensors(self, name: str) -> Any:
        return safe_open(self.path / name, "pt")


def check_file(
    folder: Path, name: str, expected: dict[str, Any], opened: BufferedReader | None = None
) -> None:
    """Compares a file with its entry in the manifest. One that is `opened` may have no name now."""
    if opened is None and not (folder / name).is_file():
        raise DamagedCheckpoint(folder, f"{name} is missing")
    with opened or (folder / name).open("rb") as file:
        if (size := file.seek(0, os.SEEK_END)) != expected["size"]:
            raise DamagedCheckpoint(folder, f"{name} has {size} of its {expected['size']} bytes")
        file.seek(0)
        if hashlib.file_digest(file, xxhash.xxh3_128).hexdigest() != expected["xxh3_128"]:
            raise DamagedCheckpoint(folder, f"{name} does not match its checksum")


def _join(shards: list[tuple[Any, dict[str, list[int]]]], key: str, shape: list[int]) -> Tensor:
    pieces = [(file.get_tensor(key), offsets[key]) for file, offsets in shards if key in offsets]
    whole = pieces[0][0].new_empty(shape)
    for piece, offset in pieces:
        if piece.numel():
            region = zip(offset, piece.shape, strict=True)
            whole[tuple(slice(start, start + size) for start, size in region)] = piece
    return whole


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, checksum = int(manifest["format_version"]), manifest.pop("checksum", None)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(path, f"{MANIFEST} is missing") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(path, f"{MANIFEST} cannot be read") from None
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade steady-trainer to open it."
        )
    if checksum != _checksum_of_manifest(manifest):
        raise DamagedCheckpoint(path, f"{MANIFEST} does not match its checksum")
    return dict(manifest)


def _checksum_of_manifest(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def _describe_file(path: Path) -> dict[str, Any]:
    return {"size": path.stat().st_size, "xxh3_128": file_checksum(path).hex()}


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("steady-trainer", "torch", "transformers", "safetensors", "numpy"):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
