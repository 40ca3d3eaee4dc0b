"""The state of a model that its `state_dict` leaves out: which parts are frozen or in eval mode."""

from torch import nn

from trainer.errors import ConfigError


class ModelFlags:
    """Follows what callbacks change, so that a resume finds the model as they left it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._modes = {name: module.training for name, module in model.named_modules()}
        self._trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._left_out = {name: p for name, p in model.named_parameters() if not p.requires_grad}

    def check(self, who: str) -> None:
        """Runs after the user's code has had the model."""
        if not self._model.training:  # It may have been left so after generating a sample.
            for name, module in self._model.named_modules():
                module.training = self._modes.get(name, True)
        for name, parameter in self._left_out.items():
            if parameter.requires_grad:
                raise ConfigError(
                    f"{who} unfroze {name}, which the optimizer lacks since it was frozen at the "
                    "start. Leave it trainable there, and freeze it in on_start if run.step is 0."
                )

    def state_dict(self) -> dict[str, list[str]]:
        modules = self._model.named_modules()
        return {
            "frozen": [name for name, each in self._trained.items() if not each.requires_grad],
            "switched": [name for name, m in modules if m.training != self._modes.get(name, True)],
        }

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        for name in self._trained.keys() & set(state["frozen"]):
            self._trained[name].requires_grad_(False)
        for name, module in self._model.named_modules():
            if name in state["switched"]:
                module.training = not self._modes[name]
