"""Takes passwords and tokens out of a command line that is kept, or a config that is sent."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.config.overrides import is_path
from trainer.utils.urls import SHORTEST_SECRET, without_credentials, without_url_credentials

HIDDEN = "***"
# The name ends in one of these, so that `max_tokens` and `tokenizer` stay.
_SECRET_NAME = (
    r"(?:token|secret|password|passwd|passphrase|credentials?|authorization|webhook(?:_url)?"
    r"|(?<![a-z])(?:(?:api|access|secret|private)?key|auth|pass|pwd|dsn))"
)
# Hugging Face, GitHub, GitLab, OpenAI, Slack and AWS give their tokens such a start.
_KNOWN_TOKEN = (
    r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AKIA)(?=[\w-]*[A-Z])[\w-]{16,}"
)
_URL_PASSWORD = r"(?s)(?<=://)[^/]*:.*@"  # It may hold a slash.
# These only sound like secrets: `pad_token: <pad>`, and `label_key: label`.
_ORDINARY = r"(?s).*token=[<\[].*[>\]]|(?!.*(?:api|access|secret|private)_?key=).*key=[a-z_./]*"


def is_secret_name(name: str) -> bool:
    return re.search(f"{_SECRET_NAME}$", name, re.IGNORECASE) is not None


def without_secrets(words: Sequence[str]) -> list[str]:
    cleaned = []
    for before, word in zip(["", *words], words, strict=False):
        if before.startswith("-") and "=" not in before and is_secret_name(before):
            word = HIDDEN
        word = re.sub(_URL_PASSWORD, f"{HIDDEN}@", word)
        word = re.sub(rf"(?is)({_SECRET_NAME}[\"']?\s*[=:]).+", rf"\1{HIDDEN}", word)
        cleaned.append(re.sub(_KNOWN_TOKEN, HIDDEN, without_credentials(word)))
    return cleaned


def for_trackers(config: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config, in which ${oc.env:API_KEY} has been resolved like any other value."""
    # PWD, and a variable that names a file of credentials, hold only a path.
    secrets = [v for name, v in os.environ.items() if is_secret_name(name) and not is_path(v)]

    def cleaned(value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: cleaned(item, str(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [cleaned(item, name) for item in value]
        if not isinstance(value, str):
            return value
        if is_secret_name(name) and not re.fullmatch(_ORDINARY, f"{name.lower()}={value}"):
            return HIDDEN
        for secret in secrets:
            value = value.replace(secret, HIDDEN) if len(secret) >= SHORTEST_SECRET else value
        value = re.sub(_KNOWN_TOKEN, HIDDEN, value)
        if name == "notes":  # A link in them needs its query.
            return value
        return without_url_credentials(re.sub(_URL_PASSWORD, f"{HIDDEN}@", value))

    return dict(cleaned(config, ""))
