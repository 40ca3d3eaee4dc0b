"""Text as a memory-mapped array of character numbers, and rows cut from it."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainer.data.cache import cached
from trainer.data.files import SourceFiles, find_files
from trainer.data.formats.text import open_text
from trainer.errors import DataError
from trainer.utils.console import log, progress

UNKNOWN = -1  # It stands for padding or a character that the model lacks, and has no loss.
CHUNK = 1 << 20


@dataclass(frozen=True)
class Text:
    """`codes` are positions in `alphabet`. `checksum` is of the text, whatever its encoding."""

    codes: NDArray[Any]
    alphabet: str
    checksum: str

    @classmethod
    def of_files(cls, spec: str | list[str], key: str) -> "Text":
        paths = find_files(spec, key)

        def chunks() -> Iterator[str]:
            last = "\n"
            for path in paths:
                with open_text(path) as file:
                    yield "" if last.endswith("\n") else "\n"  # Each file starts on a new line.
                    while chunk := file.read(CHUNK):
                        yield (last := chunk)

        def prepare(folder: Path) -> None:
            with sources.unchanged():
                _prepare(chunks, folder, f"{key}={spec}")

        sources = SourceFiles(paths)
        return cls._prepared(sources.checksum(), prepare)

    @classmethod
    def of_python_manual(cls) -> "Text":
        from pydoc_data.topics import topics

        # A fifth of the paragraphs appear twice, which would leak into the validation text.
        paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
        text = "\n\n".join(dict.fromkeys(each.strip("\n") for each in paragraphs if each.strip()))
        identity = xxhash.xxh3_128_hexdigest(text.encode())
        return cls._prepared(identity, lambda folder: _prepare(lambda: iter([text]), folder, ""))

    @classmethod
    def _prepared(cls, identity: str, prepare: Callable[[Path], None]) -> "Text":
        folder = cached(f"characters-1-{identity}", prepare)
        about = json.loads((folder / "about.json").read_text(encoding="ascii"))
        codes = np.memmap(folder / "codes.bin", _code_type(about["alphabet"]), mode="r")
        return cls(np.asarray(codes), about["alphabet"], about["checksum"])


class Blocks:
    """Rows of `context` characters and the one after, so each character is predicted once."""

    def __init__(self, codes: NDArray[Any], alphabet: str, vocabulary: str, context: int) -> None:
        self._codes, self._context = codes, context
        place = {character: index for index, character in enumerate(vocabulary)}
        self._ids = np.array([place.get(character, UNKNOWN) for character in alphabet])

    @property
    def characters(self) -> int:
        return len(self._codes)

    def __len__(self) -> int:
        return -(-(len(self._codes) - 1) // self._context)

    def starts_with(self, codes: NDArray[Any]) -> bool:
        """Whether its first row is the very start of these, as that of the training rows is."""
        return bool(np.may_share_memory(self._codes[:1], codes[:1]))

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        start, size = index * self._context, self._context + 1
        row: NDArray[np.int64] = self._ids[self._codes[start : start + size]]
        return (
            row if len(row) == size else np.pad(row, (0, size - len(row)), constant_values=UNKNOWN)
        )


def held_out_share(val: str | list[str] | None, val_fraction: float | None) -> float:
    return 0.0 if val is not None else 0.1 if val_fraction is None else val_fraction


@dataclass(eq=False)
class Corpus:
    """The training text, and the validation text: a file of its own, or the last part."""

    train: str | list[str] | None
    val: str | list[str] | None
    held_out: float
    context: int
    section: str = "task"  # Its keys are under this one.

    @cached_property
    def text(self) -> Text:
        if self.train is None:
            return Text.of_python_manual()
        return Text.of_files(self.train, f"{self.section}.train")

    @cached_property
    def _val_text(self) -> Text | None:
        return None if self.val is None else Text.of_files(self.val, f"{self.section}.val")

    @property
    def alphabet(self) -> str:
        return self.text.alphabet

    @property
    def _cut(self) -> int:
        return int(len(self.text.codes) * (1 - self.held_out))

    def blocks(self, split: str, vocabulary: str) -> Blocks | None:
        if split == "val" and self._val_text:
            text, codes = self._val_text, self._val_text.codes
            self.warn_of_unknown(
                text.alphabet, vocabulary, f"{self.section}.val", "left out of the loss"
            )
        elif split == "val" and not self.held_out:
            return None
        else:
            text = self.text
            codes = text.codes[: self._cut] if split == "train" else text.codes[self._cut :]
        if len(codes) < 2:
            raise DataError(
                f"{len(text.codes)} characters are too few to train and validate on. "
                "Give more text, or task.val_fraction=0."
            )
        return Blocks(codes, text.alphabet, vocabulary, self.context)

    def blocks_of_files(self, key: str, vocabulary: str) -> Blocks:
        """Of all that its `val` names, which the setting `key` has given it."""
        text = Text.of_files(self.val or [], key)
        self.warn_of_unknown(text.alphabet, vocabulary, key, "left out of the loss")
        return Blocks(text.codes, text.alphabet, vocabulary, self.context)

    def inputs_and_targets(self, rows: list[Any]) -> tuple[Tensor, Tensor]:
        ids = np.stack(rows)
        return torch.from_numpy(ids[:, :-1].clip(0)), torch.from_numpy(ids[:, 1:].copy())

    def count_known(self, targets: Tensor) -> int:
        return int(np.count_nonzero(targets.numpy() != UNKNOWN))

    def loss_on_known(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=UNKNOWN)

    def describe(self, vocabulary: str) -> str:
        source = "Python's reference manual" if self.train is None else self.train
        size = f"{len(self.text.codes):,} characters, {len(vocabulary)} symbols"
        held_out = f"; the last {self.held_out * 100:g}% validates" if self.held_out else ""
        return f"{source}: {size}{held_out}"

    def fingerprint(self) -> dict[str, str]:
        return {
            "training data": f"{self.text.checksum}/{self._cut}/{self.context}",
            "validation data": self._val_text.checksum if self._val_text else "",
        }

    def warn_of_unknown(self, text: str, vocabulary: str, source: str, fate: str) -> None:
        if unknown := "".join(sorted(set(text) - set(vocabulary))):
            log.warning(
                "%s has %d symbols that the training text lacks. They are %s: %r",
                *(source, len(unknown), fate, unknown[:40]),
            )


def _prepare(chunks: Callable[[], Iterator[str]], folder: Path, source: str) -> None:
    digest, size = xxhash.xxh3_128(), 0
    characters: set[str] = set()
    for chunk in chunks():
        digest.update(chunk.encode())
        characters.update(chunk)
        size += len(chunk)
    if size < 2:
        raise DataError(f"{source} holds no text to learn from.")
    alphabet = "".join(sorted(characters))
    code_of = np.zeros(ord(alphabet[-1]) + 1, _code_type(alphabet))
    code_of[_code_points(alphabet)] = np.arange(len(alphabet))
    with (folder / "codes.bin").open("wb") as file, progress("Reading text", size) as advance:
        for chunk in chunks():
            file.write(code_of[_code_points(chunk)].tobytes())
            advance(len(chunk))
    about = {"alphabet": alphabet, "checksum": digest.hexdigest()}
    (folder / "about.json").write_text(json.dumps(about), encoding="ascii")


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _code_type(alphabet: str) -> np.dtype[Any]:
    return np.min_scalar_type(len(alphabet) - 1)
