"""Which keys a config's ${...} refer to. Nothing here resolves one."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

KeyPath = tuple[str, ...]  # A position in a list is a part too.

_OPENING = r"(?<!\\)(?:\\\\)*\$\{\s*"
# These of OmegaConf's resolvers take a key.
_TAKES_A_KEY = r"""oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['"]?"""
_KEY = r"""(?P<dots>\.*)(?P<key>[^\s:,'"${}]*)"""
_REFERENCE = re.compile(rf"""{_OPENING}(?:{_TAKES_A_KEY})?{_KEY}(?=\s*(?P<end>[,'"$}}]))""")
_LINK = re.compile(r"\$\{\s*[^\s:${}]+\s*\}")


def leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(node, Mapping | list):
        for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from leaves(item, (*path, str(key)))
    else:
        yield path, node


def references(node: Any, path: KeyPath = ()) -> set[KeyPath]:
    """The keys that are named anywhere in the node, which stands at `path`."""
    found = set()
    for place, value in leaves(node, path):
        for match in _REFERENCE.finditer(value) if isinstance(value, str) else ():
            parts = re.split(r"[.\[]", match["key"].replace("]", ""))
            if match["end"] == "$":  # The rest of the key is itself a ${...}.
                parts.pop()
            start = place[: -len(match["dots"])] if match["dots"] else ()
            found.add((*start, *filter(None, parts)))
    return found - {()}


def reachable(values: Mapping[str, Any], start: Iterable[KeyPath]) -> set[KeyPath]:
    """The keys in `start`, those that they refer to, and so on."""
    links = {path: references(value, path) for path, value in leaves(values) if "${" in str(value)}
    found, waiting = set(start), list(start)
    while waiting:
        key = waiting.pop()
        for path in [path for path in links if overlap(path, key)]:
            new = links.pop(path) - found
            found |= new
            waiting += new
    return found


def texts_behind(values: Mapping[str, Any], path: KeyPath) -> str:
    """All that is written for a key and for those that it needs, to be searched for a resolver."""
    needs = reachable(values, [path])
    return str([text for at, text in leaves(values) if any(overlap(at, each) for each in needs)])


def overlap(one: KeyPath, other: KeyPath) -> bool:
    """Whether they are the same key, or one holds the other."""
    return one[: len(other)] == other[: len(one)]


def as_written(values: Mapping[str, Any], path: KeyPath) -> Any:
    """What was written for a key, at the end of any chain of plain ${other.key}. It has no loop."""
    node: Any = values
    for depth, part in enumerate(path, start=1):
        if not isinstance(node, Mapping | list):
            return None  # A resolver made the node.
        items = node.items() if isinstance(node, Mapping) else enumerate(node)
        node = next((item for key, item in items if str(key) == part), None)
        if isinstance(node, str) and _LINK.fullmatch(node):
            for target in references(node, path[:depth]):
                return as_written(values, target + path[depth:])
    return node
