"""Finds a model's repeated blocks, the unit of layer decay, Child-Tuning and sharding."""

from torch import nn


def block_stacks(model: nn.Module) -> list[dict[str, nn.Module]]:
    """The outermost lists of like modules, each as {qualified name: block}.

    An encoder-decoder has two stacks; a model without repetition has none.
    """

    def search(module: nn.Module, prefix: str) -> list[dict[str, nn.Module]]:
        children = {
            prefix + name: child
            for name, child in module.named_children()
            if next(child.parameters(), None) is not None
        }
        alike = len({type(child) for child in children.values()}) == 1
        # A Sequential with one layer is a wrapper, but a ModuleList with one is a shallow model.
        if isinstance(module, nn.ModuleList) and children:
            return [children]
        if isinstance(module, nn.Sequential) and alike and len(children) > 1:
            return [children]
        return [stack for name, child in children.items() for stack in search(child, name + ".")]

    return search(model, "")


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """Every repeated block by its qualified name, from the input side to the output side."""
    return {name: block for stack in block_stacks(model) for name, block in stack.items()}
