import json
from pathlib import Path

import trainer


class WriteScores(trainer.Callback):
    """Writes a file for each evaluation."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_evaluate(self, run, metrics) -> None:
        if run.is_main:
            self.folder.mkdir(exist_ok=True)
            (self.folder / f"step-{run.step}.json").write_text(json.dumps(dict(metrics)))
