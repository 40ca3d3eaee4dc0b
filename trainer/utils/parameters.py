"""Counts and replaces the tensors of a model."""

from collections.abc import Callable, Iterator
from itertools import chain

from torch import Tensor, nn


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, a tied one under each of its names."""
    return chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )


def replace_tensors(model: nn.Module, new: Callable[[str, Tensor], Tensor]) -> None:
    """Puts `new(name, tensor)` in the place of each parameter and buffer, and keeps their ties.

    The largest come first, while there is most room for what making them takes.
    """
    names: dict[Tensor, list[str]] = {}
    for name, tensor in named_tensors(model):
        names.setdefault(tensor, []).append(name)
    for aliases in [names.pop(tensor) for tensor in sorted(names, key=Tensor.numel, reverse=True)]:
        places = [name.rpartition(".") for name in aliases]
        old = getattr(model.get_submodule(places[0][0]), places[0][2])
        if (tensor := new(aliases[0], old)) is old:
            continue
        if isinstance(old, nn.Parameter):
            tensor = nn.Parameter(tensor.detach(), old.requires_grad)
        for owner, _, attribute in places:
            setattr(model.get_submodule(owner), attribute, tensor)


def count_parameters(model: nn.Module) -> int:
    return sum(vars(each).get("_counts_as", each.numel()) for each in model.parameters())


def count_as(packed: nn.Parameter, count: int) -> nn.Parameter:
    """Notes how many of the model's parameters a quantised tensor stands for."""
    vars(packed)["_counts_as"] = count
    return packed
