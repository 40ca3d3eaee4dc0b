"""Draws the validation curves of experiment=pretrain_small for docs/pretraining.md.

python scripts/pretrain_curves.py --books 'litbank/train-*' --maths gsm8k/train.jsonl

It makes two runs. One is undisturbed. The other is killed between two checkpoints, near its
middle, and resumed on two processes. A repeated command goes on from what is there.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from trainer.cli.plots import picture, whole_steps
from trainer.config.compose import compose
from trainer.runs.folder import RunFolder

SOURCES = ("books", "maths")
KILLED_AFTER = 0.45  # It is a share of the steps.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="further settings of both runs")
    for name in SOURCES:
        parser.add_argument(f"--{name}", required=True, help=f"task.mix.{name}.train")
    parser.add_argument("--folder", type=Path, default=Path("outputs/pretrain_curves"))
    parser.add_argument("--plot", type=Path, default=Path("docs/images/pretraining.png"))
    given = parser.parse_intermixed_args()
    files = [f"task.mix.{name}.train={getattr(given, name)}" for name in SOURCES]
    words = ["experiment=pretrain_small", *files, *given.overrides]
    command = [sys.executable, "-m", "trainer", *words, "resume=auto"]
    calm, killed = (RunFolder(given.folder / name) for name in ("undisturbed", "killed"))

    started = time.monotonic()
    subprocess.run([*command, f"run_dir={calm.path}"], check=True)
    seconds = time.monotonic() - started
    note = given.folder / "killed-at"
    if not note.exists():
        goal = KILLED_AFTER * (compose(words).train.steps or 0)
        note.write_text(str(kill([*command, f"run_dir={killed.path}"], killed, goal)))
    subprocess.run([*command, f"run_dir={killed.path}", "parallel.nproc=2"], check=True)

    draw(given.plot, calm, killed, int(note.read_text()))
    print(f"The undisturbed run took {seconds:.0f} s. The other died at step {note.read_text()}.")
    for name in SOURCES:
        first, second = (curve(run, name) for run in (calm, killed))
        last, gap = max(first), max(abs(first[step] - second[step]) for step in first)
        print(f"val/{name}/loss: {first[last]:.4f} and {second[last]:.4f}, at most {gap:.1e} apart")


def kill(command: list[str], run: RunFolder, goal: float) -> int:
    """Starts the run, and kills it once it has logged this step and has a checkpoint."""
    process, step = subprocess.Popen(command, start_new_session=True), 0
    try:
        while step < goal or not any(run.checkpoints.glob("step-*")):
            if process.poll() is not None:
                sys.exit("The run ended before it could be killed.")
            time.sleep(0.2)
            step = max((record["step"] for record in run.records()), default=0)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return step


def curve(run: RunFolder, source: str) -> dict[int, float]:
    key = f"val/{source}/loss"
    return {record["step"]: record[key] for record in run.records() if key in record}


def draw(path: Path, calm: RunFolder, killed: RunFolder, killed_at: int) -> None:
    styles = {
        "undisturbed": (calm, {"linewidth": 2}),
        "killed, and resumed on two processes": (killed, {"linestyle": "", "marker": "o"}),
    }
    with picture(path, height=3.4) as figure:
        for axes, source in zip(figure.subplots(1, len(SOURCES)), SOURCES, strict=True):
            for label, (run, style) in styles.items():
                points = curve(run, source)
                axes.plot(list(points), list(points.values()), label=label, markersize=4, **style)
            axes.axvline(killed_at, color="gray", linewidth=0.8, label="the kill")
            axes.set_title(f"val/{source}/loss")
            whole_steps(axes)
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)


if __name__ == "__main__":
    main()
