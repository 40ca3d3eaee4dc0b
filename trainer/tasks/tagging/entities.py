"""Finds the entities in a sentence's tags, by the rules of the CoNLL-2000 script conlleval."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
# E and S are BIOES's end and single. BILOU calls them L and U, and BMES has M for I.
PREFIXED = re.compile(r"([BIESLUM])(?:-(.+))?")


class Entity(NamedTuple):
    kind: str
    start: int
    end: int  # This is the word after its last.


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether these are tags such as B-PER, and not classes of single words such as NOUN."""
    return all(tag == OUTSIDE or PREFIXED.fullmatch(tag) for tag in tags)


def entities_in(tags: Sequence[str], prefixed: bool = True) -> list[Entity]:
    """It reads IOB1, IOB2 and BIOES alike. Without prefixes, each word but an O is an entity."""
    if not prefixed:
        return [Entity(tag, n, n + 1) for n, tag in enumerate(tags) if tag != OUTSIDE]
    entities: list[Entity] = []
    is_open = False
    for number, tag in enumerate(tags):
        if tag == OUTSIDE:
            is_open = False
            continue
        prefix, kind = tag[0], tag[2:]
        if is_open and prefix in "IELM" and entities[-1].kind == kind:
            entities[-1] = entities[-1]._replace(end=number + 1)
        else:
            entities.append(Entity(kind, number, number + 1))
        is_open = prefix in "BIM"
    return entities


def as_iob2(tags: Sequence[str]) -> list[str]:
    """The one scheme that transformers' pipeline groups: B starts each entity, and I goes on."""
    written = [OUTSIDE] * len(tags)
    for kind, start, end in entities_in(tags):
        written[start:end] = [iob2_tag("B", kind)] + [iob2_tag("I", kind)] * (end - start - 1)
    return written


def iob2_tag(prefix: str, kind: str) -> str:
    return f"{prefix}-{kind}" if kind else prefix
