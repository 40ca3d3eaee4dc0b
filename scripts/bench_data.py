"""Measures how the time and memory of preparing a CSV file grow with its rows.

    python scripts/bench_data.py [--model NAME] [--rows 100000 1000000]

Each size is prepared in a new process with an empty cache, and then opened again in another.
"""

import argparse
import csv
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLASSES = 77
WORDS = (
    "my card has not arrived and I would like to know why the transfer, which was sent on Monday, "
    "is still pending; can you refund the fee or change the exchange rate for this account?"
)
BATCH_SIZE, BATCHES = 32, 1000


def write_rows(path: Path, count: int) -> None:
    chance, words = random.Random(0), WORDS.split()
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for number in range(count):
            text = " ".join(chance.choices(words, k=chance.randint(4, 30)))
            writer.writerow([f"{text} {number}", f"class_{number * CLASSES // count}"])


def measure(model: str, path: str) -> dict[str, float]:
    import datasets  # noqa: F401 - imports are the same at any size, so they are not timed

    from trainer.tasks.classify import Classify

    task = Classify(model, path)
    task.preprocessor.check_model()
    start = time.perf_counter()
    rows = task.dataset("train")
    task.fingerprint()
    seconds = time.perf_counter() - start
    # Taken before any row is read: pages of the mapped file would count, though the system can
    # take them back at any time.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)

    assert rows
    chance = random.Random(0)
    batches = [chance.choices(range(len(rows)), k=BATCH_SIZE) for _ in range(BATCHES)]
    start = time.perf_counter()
    for indices in batches:
        task.collate(rows.__getitems__(indices))
    batch_ms = (time.perf_counter() - start) / BATCHES * 1000
    return {"seconds": seconds, "megabytes": megabytes, "batch_ms": batch_ms}


def in_new_process(model: str, path: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--model", model, "--measure", str(path)]
    environment = os.environ | {"TRAINER_CACHE": str(path.parent / "cache")}
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.model, arguments.measure)))
        return

    print("| Rows | File | Preparing | Peak memory | Opening again | A random batch of 32 |")
    print("|---|---|---|---|---|---|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.csv")
            write_rows(path, count)
            first, again = (in_new_process(arguments.model, path) for _ in range(2))
            print(
                f"| {count:,} | {path.stat().st_size / 1e6:.0f} MB | {first['seconds']:.1f} s "
                f"| {first['megabytes']:.0f} MB | {again['seconds']:.2f} s "
                f"| {again['batch_ms']:.2f} ms |",
                flush=True,
            )


if __name__ == "__main__":
    main()
