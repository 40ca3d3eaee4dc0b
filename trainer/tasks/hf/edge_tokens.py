"""Start and end tokens that a text spells out, and that would otherwise be added a second time."""

from collections.abc import Iterable


def without_opening(text: str, token: str | None) -> str:
    while token and text.lstrip().startswith(token):
        text = text.lstrip().removeprefix(token)
    return text


def without_ending(text: str, tokens: Iterable[str | None]) -> str:
    known = tuple(filter(None, tokens))
    while (trimmed := text.rstrip()).endswith(known):
        text = trimmed.removesuffix(next(token for token in known if trimmed.endswith(token)))
    return text
