"""What the shipped tasks say about their settings, which composing a config reads."""

import subprocess
import sys
from importlib import import_module

import pytest

from trainer.config.roles import Role, TaskDeclaration

FILES = {
    Role.PATH: "train val test",
    Role.LABELLED_DATA: "train val val_fraction",
    Role.SOURCES: "mix",
}
PRETRAINED = FILES | {
    Role.PATH: "model train val test",
    Role.BASE_MODEL: "model revision",
    Role.PICKS_DEFAULTS: "from_scratch lora",
    Role.FIXED: "from_scratch config base_dtype",
    Role.DEFINES_MODEL: "from_scratch config",
    Role.TRAINING_ONLY: "test lora_dropout gradient_checkpointing",
}
LABELLED = {
    Role.NAME: "columns text label label_separator",
    Role.LABELLED_DATA: "train val val_fraction label label_separator",
    Role.ALL_SOURCES: "label_separator",
    Role.TRAINING_ONLY: "test lora_dropout gradient_checkpointing class_weights label_smoothing",
}
CHAT = {
    Role.PER_SOURCE: "separator as_chat",
    Role.NAME: "columns text prompt response messages tools system",
    Role.PATH: "model train val test chat_template",
    Role.TRAINING_ONLY: "test lora_dropout gradient_checkpointing as_chat chat_template",
}
PAIRS = {
    Role.NAME: "columns prompt response source_lang target_lang",
    Role.PER_SOURCE: "prefix",
    Role.ALL_SOURCES: "source_lang target_lang",
}
CHARACTERS = {
    Role.DEFINES_MODEL: "context layers heads width positions adaptive_span span_ramp",
    Role.HOLDS_OUT: "val_fraction",
}
DECLARED = {
    "classify": PRETRAINED | LABELLED,
    "causal_lm": PRETRAINED | CHAT,
    "seq2seq": PRETRAINED | PAIRS,
    "char_lm": FILES | {Role.TRAINING_ONLY: "dropout span_penalty test"} | CHARACTERS,
    "supervised": {Role.DEFINES_MODEL: "model", Role.HOLDS_OUT: "val_fraction"},
}


@pytest.mark.parametrize("name", DECLARED)
def test_a_subclass_inherits_the_declarations(name):
    class Mine(import_module(f"trainer.tasks.{name}").TASK):
        def __init__(self, **settings):
            super().__init__(**settings)

    found = TaskDeclaration.of_class(Mine)
    roles = {role: " ".join(names) for role in Role if (names := found.having(role))}
    assert roles == DECLARED[name]
    keys = {"supervised": (), "char_lm": ("char_lm",)}
    assert found.per_task_keys == keys.get(name, (name, "pretrained"))


def test_importing_a_task_loads_no_slow_library():
    code = "".join(f"import trainer.tasks.{name}; " for name in DECLARED)
    command = [sys.executable, "-c", code + "import sys; print(*sys.modules)"]
    loaded = subprocess.check_output(command, text=True).split()
    assert not {"torch", "transformers", "datasets", "pyarrow", "numpy"} & set(loaded)
