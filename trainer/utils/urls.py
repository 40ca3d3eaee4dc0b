"""Keeps credentials out of URLs, and so out of configs, logs and messages."""

import os
import re

from trainer.errors import ConfigError

URL = re.compile(r"[A-Za-z][\w+.-]+://")  # One letter would be a drive on Windows.
# For these, what stands before the @ is the name of a container or a user.
_NAME_BEFORE_HOST = ("abfs", "abfss", "az", "sftp", "ssh")
SHORTEST_SECRET = 8  # A shorter value, such as 1 or true, is a switch.


def is_url(text: object) -> bool:
    return isinstance(text, str) and URL.match(text) is not None


def refuse_credentials(text: str, key: str) -> None:
    """Refuses a URL with a password, a token or a signed query, and does not repeat it."""
    for found in URL.finditer(text):
        scheme, rest = found[0].removesuffix("://").lower(), text[found.end() :]
        has_password = re.match(r"[^/]*:.*@", rest)  # A secret key may hold a slash.
        has_token = re.match(r"[^/]*@", rest) and scheme not in _NAME_BEFORE_HOST
        if scheme != "file" and (has_password or has_token or "?" in rest):
            raise ConfigError(
                f"The URL of {key} holds credentials or a query, which would be saved and logged "
                "with it. Remove them, and give credentials in the environment, as with "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )


def without_credentials(message: str) -> str:
    """For what a storage's client says, which may quote a signed request or a key."""
    for name, value in os.environ.items():
        is_secret = re.search("KEY|SECRET|TOKEN|PASSWORD|CONNECTION_STRING", name.upper())
        if is_secret and len(value) >= SHORTEST_SECRET:
            message = message.replace(value, "***")
    return without_url_credentials(message)


def without_url_credentials(text: str) -> str:
    """Hides what stands before each URL's host, and drops its query."""
    text = re.sub(r"(?<=://)[^\s/]*@", "***@", text)
    return re.sub(r"(://[^\s?]*)\?[^\s\"']*", r"\1", text)
