"""An optimizer's state keyed by parameter name, so that it survives other groups and layouts."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.optim.base import MEMBER_KEYS, SCHEDULER_KEYS
from trainer.utils.torch_compat import is_sharded
from trainer.utils.validation import parameters_of

# These keys of a group describe this launch's optimizer, and never come from a checkpoint.
_LOCAL_KEYS = MEMBER_KEYS | {"fused", "foreach"}


class NamedOptimizerState:
    """Saves and loads `optimizer`, whose parameters belong to the bare `model`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        name_of = {parameter: name for name, parameter in model.named_parameters()}
        self.parameters = {
            name_of[p]: p for group in optimizer.param_groups for p in group["params"]
        }

    def state_dict(self) -> dict[str, Any]:
        packed = self.optimizer.state_dict()
        name_of = dict(enumerate(self.parameters))
        state, groups = packed.pop("state"), packed.pop("param_groups")
        return {
            "state": {name_of[key]: value for key, value in state.items() if key in name_of},
            "shared": {key: value for key, value in state.items() if key not in name_of},
            "groups": [
                {key: value for key, value in group.items() if key not in ("params", "param_names")}
                for group in groups
            ],
            "extra": packed,
        }

    def load_state_dict(self, saved: dict[str, Any], same_settings: bool = True) -> None:
        """Loads the state. Without `same_settings`, the groups keep the settings they have now."""
        packed = self.optimizer.state_dict() | saved["extra"]
        state = {
            name: {key: _placed_like(parameter, value) for key, value in values.items()}
            for name, parameter in self.parameters.items()
            if (values := saved["state"].get(name)) is not None
        }
        for index, name in enumerate(self.parameters):
            if name in state:
                packed["state"][index] = state[name]
        packed["state"] |= saved["shared"]

        keep = set(_LOCAL_KEYS)
        if not same_settings:
            # Other keys are still loaded: some optimizers keep running values in their groups.
            parts = getattr(self.optimizer, "parts", [self.optimizer])
            classes = [kind for part in parts for kind in type(part).__mro__[:-1]]
            arguments = {name for kind in classes for name in parameters_of(kind)}
            defaults = {key for part in parts for key in part.defaults}
            keep |= {"lr", *SCHEDULER_KEYS, *defaults & arguments}
        saved_groups = {group.get("name"): group for group in saved["groups"]}
        for group in packed["param_groups"]:
            old = saved_groups.get(group.get("name"), {})
            group.update({key: value for key, value in old.items() if key not in keep})

        self.optimizer.load_state_dict(packed)
        self._restore_dtypes(state)

    def _restore_dtypes(self, saved: dict[str, Any]) -> None:
        """torch casts loaded state to its parameter's dtype, which spoils masks and counters."""
        for name, parameter in self.parameters.items():
            for key, value in saved.get(name, {}).items():
                loaded = self.optimizer.state[parameter].get(key)
                both_tensors = isinstance(value, Tensor) and isinstance(loaded, Tensor)
                if both_tensors and loaded.dtype != value.dtype:
                    self.optimizer.state[parameter][key] = value.to(loaded.device)


def _placed_like(parameter: Any, value: Any) -> Any:
    """For a sharded parameter, this rank's shard of a state tensor that was saved whole."""
    whole = isinstance(value, Tensor) and not is_sharded(value) and value.shape == parameter.shape
    if not (whole and is_sharded(parameter)):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
