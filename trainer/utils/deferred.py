"""Tensors that hold no values, only the way to get any range of them.

A model of these is built, converted and adapted by the usual code, and unlike one on the meta
device it also runs. An operation reads the values that it needs and drops them afterwards, so a
pass holds one weight at a time, and copying a slice reads only that slice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.utils.torch_compat import (
    CAST,
    NO_TORCH_FUNCTION,
    RESHAPE_OF_A_COPY,
    tensor_without_storage,
    tree_leaves,
    tree_map_only,
    written_arguments,
)

RangeReader = Callable[[int, int], Tensor]  # It gives the elements start:stop, in new memory.

aten = torch.ops.aten
# These rearrange values without arithmetic, so their result is deferred too.
_COPIES = {CAST, aten.clone.default, aten.cat.default, aten.stack.default}
# These need only the shape, the dtype and the device of their input.
_VALUELESS = {aten.empty_like, aten.zeros_like, aten.new_empty, aten.new_zeros}


@dataclass
class _Values:
    """The counterpart of a storage: views share it, and a write replaces its `read`."""

    count: int
    read: RangeReader


@dataclass(frozen=True)
class _Geometry:
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Geometry":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @property
    def span(self) -> int:
        """The number of elements from the tensor's first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)

    def view(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


class DeferredTensor(Tensor):
    """Views, casts and copies of it are deferred too. Any other result is an ordinary tensor."""

    _source: _Values
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(
        cls, source: _Values, geometry: _Geometry, dtype: torch.dtype, device: torch.device
    ) -> "DeferredTensor":
        place = geometry.shape, geometry.strides, geometry.offset
        tensor: DeferredTensor = tensor_without_storage(cls, *place, dtype, device)
        tensor._source = source
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeferredTensor({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """`Module.to` sets this. torch alone would take the new dtype, and keep the old values."""
        if not isinstance(new, DeferredTensor):
            new = deferred(new, _reader_of(new.detach().flatten()), new.device)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._source = new._source

    def tolist(self) -> Any:
        return materialised(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return materialised(self).numpy(force=force)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(each, cls) for each in written_arguments(func, args, kwargs)):
            return _write(func, args, kwargs)
        if func.is_view or func is RESHAPE_OF_A_COPY:
            return _view(func, args, kwargs)
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if func in _COPIES and all(isinstance(each, cls) for each in tensors):
            return _copy(func, args, kwargs)
        if func.overloadpacket in _VALUELESS:
            return func(_stand_in(args[0]), *args[1:], **kwargs)
        return _computed(func, args, kwargs)


def deferred(like: Tensor, read: RangeReader, device: torch.device | str = "cpu") -> DeferredTensor:
    """A contiguous tensor of the shape and dtype of `like`, whose values `read` gives."""
    geometry = _Geometry.of(torch.empty(like.shape, device="meta"))
    return DeferredTensor(_Values(like.numel(), read), geometry, like.dtype, torch.device(device))


def materialised(tensor: Tensor) -> Tensor:
    """An ordinary tensor with the same values. One that is not deferred is given back."""
    if not isinstance(tensor, DeferredTensor):
        return tensor
    geometry = _Geometry.of(tensor)
    if not geometry.span:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    flat = tensor._source.read(geometry.offset, geometry.offset + geometry.span)
    return replace(geometry, offset=0).view(flat).detach()


def is_deferred(model: nn.Module) -> bool:
    return any(isinstance(each, DeferredTensor) for each in model.parameters())


def _computed(func: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(DeferredTensor, materialised, (args, kwargs))
    return func(*args, **kwargs)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    # In inference mode, operators that may or may not copy, such as reshape, arrive whole.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    base, *others = args
    views = func(_on_meta(base), *others, **kwargs)
    if any(view.dtype != base.dtype for view in tree_leaves(views)):
        return _computed(func, args, kwargs)

    def of_same_values(view: Tensor) -> DeferredTensor:
        return DeferredTensor(base._source, _Geometry.of(view), base.dtype, base.device)

    return tree_map_only(Tensor, of_same_values, views)


def _copy(func: Any, args: Any, kwargs: Any) -> DeferredTensor:
    args = tree_map_only(DeferredTensor, _as_of_now, args)
    first = tree_leaves(args)[0]
    device = torch.device(kwargs.get("device") or first.device)
    options = kwargs | {"device": torch.device("meta")} if "device" in kwargs else kwargs
    like = func(*tree_map_only(DeferredTensor, _on_meta, args), **options)

    def from_whole(start: int, stop: int) -> Tensor:
        whole = _computed(func, args, kwargs)
        if whole.stride() != like.stride():
            whole = torch.empty_like(like, device=device).copy_(whole)
        return whole.as_strided([stop - start], [1], start)

    keeps_order = args[0] is first and like.stride() == first.stride()
    read = _converted(first, like.dtype, device) if keeps_order else from_whole
    return DeferredTensor(_Values(like.numel(), read), _Geometry.of(like), like.dtype, device)


def _write(func: Any, args: Any, kwargs: Any) -> DeferredTensor:
    """Taking over all the values of another deferred tensor is free. Other writes need memory."""
    target, *others = args
    if len(written_arguments(func, args, kwargs)) > 1 or "out" in kwargs:
        raise NotImplementedError(f"{func} cannot write into a weight that is not yet loaded.")
    if func is aten.set_.source_Tensor:  # torch's parametrizations do this, for LoRA on experts.
        target.data = others[0]
        return target
    if torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(f"{func} cannot reshape a weight that is not yet loaded.")
    values, geometry = target._source, _Geometry.of(target)
    if (
        func is aten.copy_.default
        and isinstance(others[0], DeferredTensor)
        and (others[0].shape, others[0].stride()) == (target.shape, target.stride())
        and target.numel() == geometry.span == values.count
    ):
        values.read = _converted(others[0], target.dtype, target.device)
    else:
        flat = values.read(0, values.count)
        _computed(func, (geometry.view(flat), *others), kwargs)
        values.read = _reader_of(flat)
    return target


def _reader_of(flat: Tensor) -> RangeReader:
    return lambda start, stop: flat[start:stop].clone()


def _converted(tensor: DeferredTensor, dtype: torch.dtype, device: torch.device) -> RangeReader:
    read, offset = tensor._source.read, int(tensor.storage_offset())
    # The cast comes last, so that weights saved in half precision reach a GPU at that size.
    return lambda start, stop: read(offset + start, offset + stop).to(device).to(dtype)


def _as_of_now(tensor: DeferredTensor) -> DeferredTensor:
    """A later write to `tensor` does not reach it."""
    source = replace(tensor._source)
    return DeferredTensor(source, _Geometry.of(tensor), tensor.dtype, tensor.device)


def _on_meta(tensor: DeferredTensor) -> Tensor:
    flat = torch.empty(tensor._source.count, dtype=tensor.dtype, device="meta")
    return _Geometry.of(tensor).view(flat)


def _stand_in(tensor: DeferredTensor) -> Tensor:
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
