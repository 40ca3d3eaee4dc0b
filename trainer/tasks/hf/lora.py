"""Low-rank adapters (Hu et al. 2021, arXiv 2106.09685), through peft."""

import importlib.util
from dataclasses import dataclass
from typing import Any

from torch import nn

from trainer.data.hub import first_line
from trainer.errors import ConfigError
from trainer.utils.blocks import repeated_blocks

PEFT_TASKS = {
    "SequenceClassification": "SEQ_CLS",
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
}


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    dropout: float
    targets: list[str] | None

    @classmethod
    def of(
        cls,
        rank: int | None,
        alpha: float | None,
        dropout: float | None,
        targets: str | list[str] | None,
    ) -> "Lora | None":
        """From a task's settings, of which any may be unset."""
        if rank is None:
            if (alpha, dropout, targets) != (None, None, None):
                raise ConfigError(
                    "task.lora_alpha, task.lora_dropout and task.lora_targets have no effect "
                    "without LoRA. Add a rank, such as task.lora=8."
                )
            return None
        if targets == []:
            raise ConfigError("task.lora_targets is empty. Name some layers, or leave it out.")
        if importlib.util.find_spec("peft") is None:
            raise ConfigError("task.lora needs peft: pip install peft")
        layers = [targets] if isinstance(targets, str) else targets
        return cls(rank, alpha or 2 * rank, dropout or 0.0, layers)

    def wrap(self, model: Any, kind: str, whole: list[str], revision: str | None) -> Any:
        """Freezes the model and adds adapters. The modules named in `whole` train in full."""
        from peft import LoraConfig, get_peft_model

        layers = self._layers(model, whole)
        config = LoraConfig(
            task_type=PEFT_TASKS[kind],
            r=self.rank,
            lora_alpha=self.alpha,
            lora_dropout=self.dropout,
            target_modules=list(layers),
            modules_to_save=list(whole) or None,
            fan_in_fan_out=not any(isinstance(layer, nn.Linear) for layer in layers.values()),
        )
        try:
            return get_peft_model(model, config, revision=revision)
        except ValueError as error:
            raise ConfigError(
                f"task.lora: peft cannot adapt this model ({first_line(error)}). Choose other "
                "layers with task.lora_targets."
            ) from None

    def _layers(self, model: Any, whole: list[str]) -> dict[str, nn.Module]:
        """By default, every linear layer inside the repeated blocks."""
        from transformers.pytorch_utils import Conv1D

        linear = {
            name: layer
            for block_name, block in repeated_blocks(model).items()
            for name, layer in block.named_modules(prefix=block_name)
            if isinstance(layer, nn.Linear | Conv1D)
            and not any(f"{name}.".startswith(f"{module}.") for module in whole)
        }
        if not linear:
            raise ConfigError(f"task.lora: {type(model).__name__} has no linear layers to adapt.")
        for target in self.targets or ():
            if not any(name.endswith(f".{target}") for name in linear):
                endings = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
                raise ConfigError(
                    f"task.lora_targets: no layer is called {target!r}. Choose from: {endings}."
                )
        chosen = tuple(f".{target}" for target in self.targets or ()) or ("",)
        return {name: layer for name, layer in linear.items() if name.endswith(chosen)}
