"""Kills a real run at random moments, saves included, and compares it with an undisturbed one.

python scripts/kill_and_resume.py --kills 100 [KEY=VALUE ...]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trainer.checkpoint import CheckpointStore

# A scheduler of torch's halves the time of each start, as transformers is then not imported.
DEFAULTS = [
    "sched=one_cycle",
    "task.dropout=0.1",
    "task.layers=2",
    "train.batch_size=8",
    "train.ema=0.99",
]
TIMINGS = ("ms_per_batch", "rows_per_second", "tokens_per_second", "data_wait", "peak_memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help=f"in place of {' '.join(DEFAULTS)}")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the moments to kill at")
    given = parser.parse_intermixed_args()
    often = ["checkpoint.every=2", "log.every=1", f"eval.every={max(1, given.steps // 20)}"]
    words = [*(given.overrides or DEFAULTS), f"train.steps={given.steps}", *often, "resume=auto"]

    with tempfile.TemporaryDirectory() as scratch:
        calm, killed = Path(scratch, "calm"), Path(scratch, "killed")
        finish([*words, "checkpoint.every=null"], calm)
        pace = json.loads((calm / "summary.json").read_text())["seconds"] / given.steps
        draw, moments = random.Random(given.seed), Counter[str]()
        for left in range(given.kills, 0, -1):
            steps_each = (given.steps - last_step(killed)) / (left + 1)
            moments[kill_once(words, killed, draw, steps_each, pace)] += 1
        finish(words, killed)
        compare(calm, killed)
    print(f"{given.kills} kills ({', '.join(f'{n} {when}' for when, n in moments.items())}).")
    print("Weights, optimizer state, metrics.jsonl and TensorBoard are bit-identical.")


def start(words: list[str], folder: Path) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "trainer", *words, f"run_dir={folder}"]
    with folder.with_suffix(".log").open("wb") as log:
        return subprocess.Popen(command, stderr=log, start_new_session=True)


def finish(words: list[str], folder: Path) -> None:
    if start(words, folder).wait():
        sys.exit(folder.with_suffix(".log").read_text())


def kill_once(
    words: list[str], folder: Path, draw: random.Random, steps: float, pace: float
) -> str:
    """Starts the run, kills it, and says what it was doing."""
    started, process = time.time(), start(words, folder)
    summary, checkpoints = folder / "summary.json", folder / "checkpoints"

    def wait_until(condition: Callable[[], Any]) -> None:
        while not condition():
            if process.poll() is not None:
                sys.exit(f"The run ended by itself:\n{folder.with_suffix('.log').read_text()}")
            time.sleep(0.0005)

    def is_saving() -> bool:
        return any(checkpoints.glob(".*-step-*"))

    wait_until(lambda: summary.exists() and summary.stat().st_mtime > started)
    if at_start := draw.random() < 0.15:  # while it tidies up after the previous kill
        time.sleep(draw.uniform(0, 0.01))
    else:
        wait_until(lambda: (folder / "config.yaml").exists() and last_step(folder) > 0)
        goal = last_step(folder) + draw.uniform(0, steps)
        wait_until(lambda: last_step(folder) >= goal)
        if draw.random() < 0.5:
            wait_until(is_saving)
        time.sleep(draw.uniform(0, min(pace, 0.01) if is_saving() else pace))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return "while starting" if at_start else "during a save" if is_saving() else "between saves"


def last_step(folder: Path) -> int:
    try:
        lines = (folder / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
    except FileNotFoundError:
        return 0
    return int(json.loads(lines[-1])["step"]) if lines else 0


def compare(calm: Path, killed: Path) -> None:
    first, second = (CheckpointStore(run / "checkpoints").load() or {} for run in (calm, killed))
    for part in {"model", "ema"} & first.keys():
        torch.testing.assert_close(first[part], second[part], atol=0, rtol=0)
    states = [each["optimizer"]["state"] for each in (first, second)]
    torch.testing.assert_close(*states, atol=0, rtol=0)
    if history(calm) != history(killed) or curves(calm) != curves(killed):
        sys.exit("The weights agree, but the records differ.")


def history(run: Path) -> list[dict[str, Any]]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in record.items() if k not in TIMINGS} for record in records]


def curves(run: Path) -> dict[str, list[tuple[int, str]]]:
    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False)
    tags = set(events.Reload().Tags()["scalars"]) - set(TIMINGS)
    return {tag: [(each.step, repr(each.value)) for each in events.Scalars(tag)] for tag in tags}


if __name__ == "__main__":
    main()
