"""TensorBoard's event files: scalars, texts, hyperparameters and the config."""

import math
import textwrap
import time
from contextlib import suppress
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from trainer.config.schema import flatten
from trainer.config.yaml_files import as_yaml
from trainer.loggers.base import Record, Sink, Start
from trainer.loggers.history import HISTORY, TEXTS, read_history
from trainer.utils.files import writing_to


class TensorBoard(Sink):
    """Writes one event per record, which costs a fraction of SummaryWriter's one per value."""

    def __init__(self, start: Start) -> None:
        self._folder = start.folder / "tensorboard"
        self._folder.mkdir(exist_ok=True)
        earlier = list(self._folder.glob("events.out.tfevents.*.trainer"))
        path = self._folder / f"events.out.tfevents.{time.time():.6f}.trainer"
        self._writer = RecordWriter(path.open("wb"))
        self._write(Event(file_version="brain.Event:2"))
        if start.in_step and earlier:
            return
        # TensorBoard ignores purge_step, so points from after the checkpoint would linger.
        for old in earlier:
            old.unlink()
        self._write(Event(summary=_hyperparameters(start.config)))
        config = as_yaml(start.config).encode(errors="backslashreplace").decode()
        self._write(Event(summary=text_pb("config", textwrap.indent(config, "    "))))
        for record in read_history(start.folder / HISTORY):
            self.record(record)
        for record in read_history(start.folder / TEXTS):
            self.log_text(record["step"], record["name"], record["text"])

    def record(self, record: Record) -> None:
        event = Event(step=record["step"])
        for key, value in record.items():
            if key != "step":
                event.summary.value.add(tag=key, simple_value=math.nan if value is None else value)
        self._write(event)

    def log_text(self, step: int, name: str, text: str) -> None:
        # TensorBoard reads Markdown, in which indented text is shown as it is.
        self._write(Event(step=step, summary=text_pb(name, textwrap.indent(text, "    "))))

    def close(self, status: str) -> None:
        with suppress(OSError):  # If the disk is full, `_write` has reported it.
            self._writer.close()

    def _write(self, event: Any) -> None:
        event.wall_time = time.time()
        with writing_to(self._folder):
            self._writer.write(event.SerializeToString())
            self._writer.flush()


def _hyperparameters(config: dict[str, Any]) -> Any:
    data = HParamsPluginData()
    for key, value in flatten(config).items():
        cell = data.session_start_info.hparams[key]
        if isinstance(value, bool):
            cell.bool_value = value
        elif isinstance(value, int | float):
            cell.number_value = value
        elif value is None:
            del data.session_start_info.hparams[key]
        else:
            cell.string_value = str(value).encode(errors="replace").decode()
    summary = Summary()
    entry = summary.value.add(tag=hparams.SESSION_START_INFO_TAG, tensor=hparams.NULL_TENSOR)
    entry.metadata.CopyFrom(hparams.create_summary_metadata(data))
    return summary
