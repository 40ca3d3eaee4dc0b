"""Picks the split that a setting means, from a DatasetDict or a folder that one was saved to."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from trainer.errors import DataError
from trainer.utils.formatting import listed

# By the last part of a setting's key, these are the names that its split goes by.
SPLIT_NAMES = {"train": ("train",), "val": ("validation", "val", "valid", "dev"), "test": ("test",)}


def choose_split(splits: Collection[str], key: str, place: str, spelling: str) -> str:
    """`spelling` shows how to name one split of `place`, with SPLIT for its name."""
    wanted = SPLIT_NAMES.get(key.rpartition(".")[2], SPLIT_NAMES["test"])
    for name in (name for name in wanted if name in splits):
        return name
    raise DataError(
        f"{key}: {place} has no split {wanted[0]!r}. It has {listed([*splits])}. Give one of them "
        f"as {spelling}."
    )


def saved_dataset_files(folder: Path, key: str) -> list[Path] | None:
    """The files that hold the rows of a folder from `save_to_disk`; `None` for any other folder.

    They are those that the folder lists, since `map` and `filter` leave other Arrow files there.
    """
    try:
        if (index := folder / "dataset_dict.json").is_file():
            splits = _read_json(index)["splits"]
            folder /= choose_split(splits, key, str(folder), str(folder / "SPLIT"))
        elif not all((folder / name).is_file() for name in ("state.json", "dataset_info.json")):
            return None
        shards = _read_json(index := folder / "state.json")["_data_files"]
        return [folder / shard["filename"] for shard in shards]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise DataError(f"{key}: {index} is missing or damaged. Save the data set again.") from None


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
