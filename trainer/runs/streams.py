"""Opens a task's `IterableDataset` for a run, and refuses what a stream cannot do."""

from collections.abc import Callable
from typing import Any

from trainer.config.schema import Config
from trainer.data.stream import SAME_EACH_TIME, FirstRows, Stream
from trainer.data.stream_loader import rows_in_flight
from trainer.data.stream_reader import StreamReader
from trainer.errors import ConfigError, DataError
from trainer.parallel.world import World
from trainer.task import Task
from trainer.utils.seeding import derive

MOST_VALIDATION_ROWS = 100_000


def open_stream(
    task: Task, split: str, dataset: Any, reopen: Callable[[], Any], config: Config, world: World
) -> FirstRows:
    seed, place = derive(config.seed, "stream", split), (world.rank, world.size)
    reader = StreamReader(dataset, reopen, seed, place)
    if split == "train":
        _check_settings(task, config)
        return Stream(reader, rows_in_flight(config.train.batch_size, config.train.workers))
    # Every evaluation must score the same rows, so they are read once and kept.
    if len(rows := FirstRows(reader, MOST_VALIDATION_ROWS + 1)) > MOST_VALIDATION_ROWS:
        raise DataError(
            f"The validation stream has more than {MOST_VALIDATION_ROWS:,} rows, and is held in "
            "memory. Give its first rows only, as with .take(2000), or a data set with len and [i]."
        )
    return rows


def check_same_stream(dataset: Any, world: World) -> None:
    """It does not rely on the task's own fingerprint, which may be only a name."""
    if not isinstance(dataset, FirstRows) or world.size == 1:
        return
    main, *others = world.gather(dataset.checksum())
    for rank, own in enumerate(others, start=1):
        if own != main:
            raise ConfigError(f"Processes 0 and {rank} read different rows. {SAME_EACH_TIME}")


def describe_stream(stream: Stream, steps: int) -> str:
    resume = "uses its state_dict"
    if stream.why_no_state:
        resume = f"skips ahead, since {stream.why_no_state}"
    return f"{steps:,}, over a stream; a resume {resume}"


def _check_settings(task: Task, config: Config) -> None:
    unknown = "The training data is a stream, whose length is not known"
    if not config.train.steps:
        raise ConfigError(f"{unknown}, so train.epochs cannot count it. Give train.steps.")
    if config.eval.every == "epoch":
        raise ConfigError(f"{unknown}, so eval.every=epoch cannot hold. Give a number of steps.")
    if task.lengths("train") is not None:
        raise ConfigError(f'{unknown}. Have the task\'s lengths("train") return None.')
