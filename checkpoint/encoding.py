"""Splits nested state into JSON and tensors, and joins them again with every type intact.

What JSON cannot say is written as a one-key object whose key starts with `$`.
"""

import builtins
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.errors import CheckpointError
from trainer.utils.torch_compat import is_sharded, shard_offsets, sparse_indices, sparse_values

_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = (None, int, float, list, dict, set, str, bool, tuple)


@dataclass
class Encoded:
    """One part of a checkpoint. `offsets` places the shards that this rank writes."""

    tree: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    offsets: dict[str, list[int]] = field(default_factory=dict)


def encode(state: Any, name: str) -> Encoded:
    """Encodes `state` without copying its tensors. `name` is for error messages."""
    encoder = _Encoder(name)
    encoder.encoded.tree = encoder.encode(state, ())
    return encoder.encoded


class _Encoder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.encoded = Encoded()
        self.key_by_memory: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$float": repr(value)}
        if isinstance(value, Tensor):
            return self.encode_tensor(value.detach(), path)
        if kind is dict and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: self.encode(item, (*path, key)) for key, item in value.items()}
        if kind is list:
            return [self.encode(item, (*path, index)) for index, item in enumerate(value)]
        if kind in _COLLECTIONS.values():
            return {f"${kind.__name__}": self.encode(list(value), path)}
        if kind in _MAPPINGS.values():
            return {f"${kind.__name__}": self.encode_pairs(value, path)}
        if kind is defaultdict and value.default_factory in _FACTORIES:
            factory = getattr(value.default_factory, "__name__", None)
            return {"$defaultdict": [factory, self.encode_pairs(value, path)]}
        if kind is deque:
            return {"$deque": [self.encode(list(value), path), value.maxlen]}
        if kind is complex:
            return {"$complex": self.encode([value.real, value.imag], path)}
        if kind is range:
            return {"$range": [value.start, value.stop, value.step]}
        if kind in (torch.dtype, torch.device):
            return {f"${kind.__name__}": str(value).removeprefix("torch.")}
        if isinstance(value, Path):
            return {"$path": str(value)}
        if kind is bytes:
            return {"$bytes": self.store_bytes(value, path)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
            shape = list(value.shape) if kind is np.ndarray else None
            return {"$numpy": [self.store_bytes(value.tobytes(), path), value.dtype.str, shape]}
        where = self.name + "".join(f"[{step!r}]" for step in path)
        raise CheckpointError(
            f"{where} is a {kind.__qualname__}, which a checkpoint cannot hold without pickle. "
            "Have state_dict return tensors, arrays, numbers, text, and lists or dicts of them."
        )

    def encode_pairs(self, mapping: Any, path: tuple[Any, ...]) -> list[Any]:
        return [[self.encode(k, path), self.encode(v, (*path, k))] for k, v in mapping.items()]

    def encode_tensor(self, tensor: Any, path: tuple[Any, ...]) -> Any:
        if is_sharded(tensor):
            key = self.store(tensor.to_local(), path)
            if _is_first_replica(tensor):
                self.encoded.offsets[key] = shard_offsets(tensor)
            return {"$shards": [key, list(tensor.shape)]}
        if tensor.layout is torch.sparse_coo:
            parts = [sparse_indices(tensor), sparse_values(tensor), list(tensor.shape)]
            return {"$sparse": self.encode([*parts, tensor.is_coalesced()], path)}
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta:
            raise CheckpointError(
                f"{self.name}{list(path)} is a tensor of a kind that safetensors cannot hold. "
                "Have state_dict return it as a dense tensor."
            )
        if tensor.is_complex():
            return {"$complex_tensor": self.store(torch.view_as_real(tensor.resolve_conj()), path)}
        return {"$tensor": self.store(tensor, path)}

    def store_bytes(self, raw: bytes, path: tuple[Any, ...]) -> str:
        return self.store(torch.from_numpy(np.frombuffer(raw, np.uint8).copy()), path)

    def store(self, tensor: Tensor, path: tuple[Any, ...]) -> str:
        """Files a tensor under a readable key. Tied tensors are stored once, and so stay tied."""
        memory = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if tensor.numel() and memory in self.key_by_memory:
            return self.key_by_memory[memory]
        key = "/".join(map(str, path)).encode(errors="replace").decode() or "value"
        while key in self.encoded.tensors or key == "__metadata__":
            key += "'"
        self.encoded.tensors[key] = tensor
        self.key_by_memory[memory] = key
        return key


def _is_first_replica(sharded: Any) -> bool:
    """Of the ranks that hold the same shard, only one saves it."""
    places = zip(sharded.placements, sharded.device_mesh.get_coordinate(), strict=True)
    return not any(coordinate for placement, coordinate in places if placement.is_replicate())


def decode(tree: Any, read: Callable[[str, list[int] | None], Tensor]) -> Any:
    """The inverse of `encode`. `read(key, shape)` gets a shape where it has shards to join."""

    def build(node: Any) -> Any:
        if isinstance(node, list):
            return [build(item) for item in node]
        if not isinstance(node, dict):
            return node
        tag, content = next(iter(node.items()), ("", None))
        if not tag.startswith("$"):
            return {key: build(item) for key, item in node.items()}
        return build_tagged(tag[1:], content)

    def build_tagged(tag: str, content: Any) -> Any:
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](build(content))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(build(content)))
        match tag, content:
            case "tensor", key:
                return read(key, None)
            case "shards", [key, shape]:
                return read(key, shape)
            case "complex_tensor", key:
                return torch.view_as_complex(read(key, None))
            case "sparse", _:
                *parts, coalesced = build(content)
                return torch.sparse_coo_tensor(
                    *parts, is_coalesced=coalesced, check_invariants=True
                )
            case "bytes", key:
                return read(key, None).numpy().tobytes()
            case "numpy", [key, dtype, shape]:
                array = np.ndarray(shape or (), dtype, read(key, None).numpy().tobytes()).copy()
                return array[()] if shape is None else array
            case "float", text:
                return float(text)
            case "complex", _:
                return complex(*build(content))
            case "range", _:
                return range(*content)
            case "deque", [items, maxlen]:
                return deque(build(items), maxlen)
            case "defaultdict", [name, pairs] if getattr(builtins, name or "", None) in _FACTORIES:
                return defaultdict(name and getattr(builtins, name), build(pairs))
            case "dtype", name if isinstance(vars(torch).get(name), torch.dtype):
                return getattr(torch, name)
            case "device", name:
                return torch.device(name)
            case "path", text:
                return Path(text)
        raise CheckpointError(f"The checkpoint holds a value of the unknown kind ${tag}.")

    return build(tree)
