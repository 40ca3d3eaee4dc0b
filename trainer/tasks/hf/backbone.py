"""The model that trains: a pretrained one with optional LoRA, and what checkpoints keep of it."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from trainer.errors import CheckpointError, ConfigError, DataError
from trainer.tasks.hf.lora import Lora
from trainer.tasks.hf.pretrained import Pretrained, quiet


class Adapting(Protocol):
    """How a task fits a model to its own use."""

    def configure(self, config: Any) -> None: ...
    def finish_model(self, model: Any) -> None: ...
    def head_modules(self, model: Any) -> list[str]: ...
    def largest_id(self) -> int: ...


class Backbone:
    """`kind` ends the name of a transformers.AutoModelFor... class."""

    def __init__(
        self, pretrained: Pretrained, kind: str, lora: Lora | None, recomputes: bool
    ) -> None:
        self.pretrained, self.kind, self.lora, self.recomputes = pretrained, kind, lora, recomputes
        self.facts: dict[str, str] = {}
        self._restored: dict[str, Any] = {}
        self._files: dict[str, bytes] = {}

    def build(self, task: Adapting) -> nn.Module:
        config = copy.deepcopy(self.pretrained.config)
        task.configure(config)
        model, new = self._load(config)
        self._check_vocabulary(model, task.largest_id())
        with quiet():
            task.finish_model(model.eval())
            if self.recomputes:
                _checkpoint_activations(model)
        self._files = self._restored.get("files") or self.pretrained.files(model)

        revision = self.pretrained.commit if self.lora or not self._restored else None
        at = f" at revision {revision[:10]}" if revision else ""
        self.facts = {"pretrained": f"{self.pretrained.name}{at}, {type(model).__name__}"}
        untrained = list(dict.fromkeys(key.rpartition(".")[0] for key in new))
        if untrained:
            self.facts["new layers"] = ", ".join(untrained)
        if self.lora:
            whole = _outermost([*task.head_modules(model), *untrained])
            model = self.lora.wrap(model, self.kind, whole, revision)
            self.facts["LoRA"] = f"rank {self.lora.rank}, alpha {self.lora.alpha:g}"
        return model.train()

    def _load(self, config: Any) -> tuple[Any, list[str]]:
        if self._restored and not self.lora:  # the checkpoint has every weight
            return self.pretrained.empty_model(self.kind, config), []
        if self._restored:
            self.pretrained.require(self._restored["base"])
        return self.pretrained.load_model(self.kind, config)

    def _check_vocabulary(self, model: Any, largest_id: int) -> None:
        size = getattr(model.get_input_embeddings(), "num_embeddings", None)
        if size and largest_id >= size:
            raise DataError(
                f"task.model: the tokenizer of {self.pretrained.name} gives token {largest_id:,}, "
                f"but the model knows only {size:,}. Save it with its own tokenizer, or after "
                "resize_token_embeddings."
            )

    def fingerprint(self) -> dict[str, str]:
        facts = {"tokenizer": self.pretrained.vocabulary}
        if not self.lora:
            return facts
        # Another alpha changes no shape, but rescales all that the adapters have learnt.
        size = f"rank {self.lora.rank}, alpha {float(self.lora.alpha)}"
        return {"LoRA base model": self.pretrained.pin, "LoRA rank or alpha": size} | facts

    def assets(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "files": self._files,
            "vocabulary": self.pretrained.vocabulary,
            "lora": asdict(self.lora) if self.lora else None,
            "base": self.pretrained.pin if self.lora else None,
        }

    def restore(self, assets: dict[str, Any]) -> None:
        if assets.get("kind") != self.kind:
            raise CheckpointError(
                "The checkpoint was trained with another task. Leave task as it was."
            )
        if assets["lora"] != (asdict(self.lora) if self.lora else None):
            raise ConfigError(
                "The task.lora settings of a trained run cannot change. Leave them out."
            )
        self._restored = assets
        self.pretrained.restore(assets["files"])

    def check_can_inherit(self, assets: dict[str, Any]) -> None:
        mine = self.assets()
        if assets.get("vocabulary") != mine["vocabulary"]:
            raise ConfigError(
                f"init_from: that run has another tokenizer than {self.pretrained.name}. Set "
                "task.model to the model that it started from."
            )
        adapters = [{**(each["lora"] or {}), "dropout": None} for each in (assets, mine)]
        if assets["kind"] != mine["kind"] or assets["base"] != mine["base"]:
            difference = "task, use of LoRA or LoRA base"
        elif adapters[0] != adapters[1]:
            difference = "LoRA rank, alpha or targets"
        else:
            return
        raise ConfigError(
            f"init_from: that run differs from this one in its {difference}. Make a model of it "
            "with `trainer export RUN FOLDER`, and start from that: task.model=FOLDER."
        )

    def export(self, model: Any, folder: Path, adapter: bool) -> None:
        if adapter and not self.lora:
            raise ConfigError("--adapter needs a run that was trained with task.lora.")
        with quiet():
            if adapter:
                model.save_pretrained(folder, save_embedding_layers=False)
                (folder / "README.md").unlink(missing_ok=True)  # peft's blank model card
            else:
                (model.merge_and_unload() if self.lora else model).save_pretrained(folder)
            self.pretrained.tokenizer.save_pretrained(folder)


def _checkpoint_activations(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise ConfigError(
            f"{type(model).__name__} cannot recompute activations. "
            "Remove task.gradient_checkpointing."
        )
    # The reentrant kind works with neither DDP nor frozen embeddings.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False})  # the first name is from later versions of transformers


def _outermost(modules: list[str]) -> list[str]:
    inside = tuple(f"{name}." for name in modules)
    return [name for name in dict.fromkeys(modules) if not name.startswith(inside)]
