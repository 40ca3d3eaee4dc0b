"""Takes passwords and tokens out of a command line that is to be kept."""

import re
from collections.abc import Sequence

from trainer.utils.urls import without_credentials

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


def is_secret_name(name: str) -> bool:
    return re.search(f"{_SECRET_NAME}$", name, re.IGNORECASE) is not None


def without_secrets(words: Sequence[str]) -> list[str]:
    cleaned = []
    for before, word in zip(["", *words], words, strict=False):
        if before.startswith("-") and "=" not in before and is_secret_name(before):
            word = HIDDEN
        word = re.sub(r"(?s)(?<=://)[^/]*:.*@", f"{HIDDEN}@", word)  # A password may hold a slash.
        word = re.sub(rf"(?is)({_SECRET_NAME}[\"']?\s*[=:]).+", rf"\1{HIDDEN}", word)
        cleaned.append(re.sub(_KNOWN_TOKEN, HIDDEN, without_credentials(word)))
    return cleaned
