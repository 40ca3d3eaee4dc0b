import re
from pathlib import Path

import pytest

from trainer.cli import execute

PLAN = "plan task=char_lm task.train=a.txt task.width=8 task.layers=1 task.context=8 device=cpu"
PLAN += " train.batch_size=10 train.steps=100 eval.every=50"


@pytest.mark.parametrize(
    ("characters", "more", "advice"),
    [
        # 30,000 rows. Evaluating 150 of them twice costs a tenth of training on 1,000.
        (240_000, "", ["0.005"]),
        (240_000, "task.val_fraction=0.1", []),
        (240_000, "task.val=a.txt", []),
        (240_000, "eval.every=null", []),
        (140_000, "", []),
    ],
)
def test_a_default_hold_out_that_outweighs_training_gets_advice(
    in_tmp, capsys, characters, more, advice
):
    Path("a.txt").write_text("abcd" * (characters // 4))
    words = dict(word.partition("=")[::2] for word in f"{PLAN} {more}".split()[1:])
    assert execute(["plan", *map("=".join, words.items())]) == 0
    assert re.findall(r"fewer with task.val_fraction=(\S+)\.", capsys.readouterr().err) == advice
