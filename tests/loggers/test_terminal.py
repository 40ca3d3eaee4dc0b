"""What a run shows in a pipe and on a real terminal."""

import os
import pty
import re
import subprocess
import sys

import pytest

import trainer
from tests.toys import QUICK, ROOT, TOY, Tagging, records, train_object
from trainer.loggers import terminal


class Chatty(trainer.Callback):
    def on_step(self, run, loss):
        print(f"[said] {run.step}")

    def on_end(self, run, status):
        print("unfinished line", end="")


class Talkative(Tagging):
    def evaluate(self, model, batch):
        print("evaluating")
        return super().evaluate(model, batch)


def screen(output):
    """The lines that a terminal is left with, after cursor movements and erasures."""
    lines, row, column = [""], 0, 0
    for token in re.findall(r"\x1b\[[\d;?]*\w|.", output, re.DOTALL):
        if token == "\r":
            column = 0
        elif token == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif token == "\x1b[1A":
            row -= 1
        elif token == "\x1b[2K":
            lines[row] = ""
        elif len(token) == 1:
            lines[row] = lines[row][:column].ljust(column) + token + lines[row][column + 1 :]
            column += 1
    return [line.rstrip() for line in lines]


def on_a_terminal(arguments, folder, stdout=None):
    """All that Python writes to a terminal when it is given these arguments."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "80"}
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdout=stdout or theirs,
        stderr=theirs,
        env=environment,
        cwd=folder,
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as device, pytest.raises(OSError):  # noqa: PTH123
        while True:
            shown += device.read(4096)
    assert process.wait() == 0
    return shown


@pytest.mark.parametrize("to_file", [False, True])
def test_what_user_code_prints_outlasts_the_bar(tmp_path, to_file):
    words = [*TOY, *QUICK, "train.steps=3", "eval.every=2", f"task.name={__name__}.Talkative"]
    words.append(f"callbacks.a._target_={__name__}.Chatty")
    with (tmp_path / "out.txt").open("w") as file:
        shown = on_a_terminal(["-m", "trainer", *words], tmp_path, file if to_file else None)
    assert re.search(rb"grad [\d.]+  \d\.\d GB  \d+ ms/step  \d+s left", shown)
    lines = (tmp_path / "out.txt").read_text().splitlines() if to_file else screen(shown.decode())
    printed = [line for line in lines if re.search("said|evaluating|unfinished", line)]
    assert printed[-6:] == [
        *("[said] 1", "[said] 2", "evaluating", "[said] 3", "evaluating", "unfinished line")
    ]


@pytest.mark.parametrize("seconds", [0, 1000])
def test_a_piped_line_has_its_own_steps_loss(tmp_path, capsys, monkeypatch, seconds):
    class Spoilt(Tagging):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            return loss * float("nan") if len(self.seen[True]) == 2 else loss

    monkeypatch.setattr(terminal, "SECONDS_BETWEEN_PLAIN_LINES", seconds)
    train_object(Spoilt(val_rows=0), tmp_path, *QUICK, "train.steps=5", "log.every=1")
    printed = capsys.readouterr().err
    assert f"grad norm {records(tmp_path, 'grad_norm')[5]:.3g}  memory " in printed
    shown = dict(re.findall(r"step (\d)/5  (.*?)  lr", printed))
    assert list(shown) == (["1", "5"] if seconds else list("12345"))
    losses = records(tmp_path, "train/loss")
    for step, text in shown.items():
        assert text == ("no update" if step == "2" else f"loss {losses[int(step)]:.4f}")


PREDICTING = """
from trainer.data.write import write_rows
from trainer.utils.console import messages, progress

def rows():
    with progress("Predicting", 2) as advance:
        for number in range(2):
            yield {"[b]": str(number) * 100}
            advance(1)

with messages():
    write_rows(rows(), None)
"""


def test_predicted_rows_stand_whole_above_the_bar(tmp_path):
    shown = on_a_terminal(["-c", PREDICTING], tmp_path).decode()
    assert "Predicting" in shown
    assert list(filter(None, screen(shown))) == [f'{{"[b]": "{digit * 100}"}}' for digit in "01"]
