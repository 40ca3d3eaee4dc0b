"""Looks for an API key where W&B's client would. Importing the client would slow every start."""

import configparser
import netrc
import os
from pathlib import Path
from urllib.parse import urlsplit

WITHOUT_A_SERVER = ("offline", "dryrun", "disabled")


def lacks_key() -> bool:
    """Whether a run would be online, and surely not logged in. In doubt, the client gets to try."""
    try:
        settings = _settings()
        servers = _servers_in_netrc()
    except (OSError, ValueError, RuntimeError, configparser.Error, netrc.NetrcParseError):
        return False
    server = urlsplit(settings.get("base_url", "https://api.wandb.ai")).netloc
    return not (
        settings.get("mode") in WITHOUT_A_SERVER
        or any(settings.get(name) for name in ("api_key", "identity_token_file", "disabled"))
        or any(each in (server, "default") or "wandb" in each for each in servers)
        or "SM_TRAINING_ENV" in os.environ  # SageMaker has a file of secrets.
    )


def _settings() -> dict[str, str]:
    """Those of `wandb login` and `wandb offline`, and the variables over them."""
    shared = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    files = configparser.ConfigParser(interpolation=None)
    files.read([shared / "settings", "wandb/settings", ".wandb/settings"])
    variables = {name: v for name, v in os.environ.items() if name.startswith("WANDB_") and v}
    return dict(files["default"] if files.has_section("default") else {}) | {
        name.removeprefix("WANDB_").lower(): value for name, value in variables.items()
    }


def _servers_in_netrc() -> list[str]:
    names = [os.environ["NETRC"]] if os.environ.get("NETRC") else ["~/.netrc", "~/_netrc"]
    files = [file for name in names if (file := Path(name).expanduser()).exists()]
    return [server for file in files for server in netrc.netrc(str(file)).hosts]
