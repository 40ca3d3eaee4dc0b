"""Data sets on the Hugging Face Hub, and short messages for whatever goes wrong there."""

import logging
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from trainer.errors import DataError
from trainer.utils.console import console, logger_set_to

PREFIX = "hf://"
SECONDS_TO_ANSWER = 15
DATASET = re.compile(r"(?P<name>[\w.-]+/[\w.-]+)(?:/(?P<config>[^/:]+))?(?::(?P<split>.+))?")
# owner/name is also a relative path, so without the prefix it must not look like a file.
BARE_DATASET = re.compile(r"\w[\w-]*/[\w-]+(?::.+)?")


def names_dataset(spec: str) -> bool:
    if spec.startswith(PREFIX):
        return True
    return bool(BARE_DATASET.fullmatch(spec)) and not Path(spec.partition("/")[0]).exists()


def load_dataset(spec: str, key: str, default_split: str) -> Any:
    """Loads hf://OWNER/NAME[/CONFIG][:SPLIT], memory-mapped from the `datasets` cache."""
    parts = DATASET.fullmatch(spec.removeprefix(PREFIX))
    if not parts:
        raise DataError(f"{key}: write {spec} as {PREFIX}OWNER/NAME[/CONFIG][:SPLIT].")
    import datasets

    if not console.is_terminal:
        datasets.disable_progress_bars()
    was_offline = datasets.config.HF_HUB_OFFLINE
    try:
        datasets.config.HF_HUB_OFFLINE = was_offline or not is_reachable()
        with quiet_hub():
            split = parts["split"] or default_split
            return datasets.load_dataset(parts["name"], parts["config"], split=split)
    except Exception as error:  # Each layer down to the network has errors of its own.
        raise DataError(f"{key}: {spec} {why_unavailable(error, 'data set')}") from None
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def is_reachable() -> bool:
    """Asks once. Left to itself, the client retries for half a minute before it gives up."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=SECONDS_TO_ANSWER, follow_redirects=False)
    except Exception:  # The kinds of error depend on the client's version.
        return False
    return True


def quiet_hub() -> AbstractContextManager[None]:
    """Holds back the client's report of each retry; the outcome gets one message of ours."""
    return logger_set_to(logging.getLogger("huggingface_hub"), logging.ERROR)


def why_unavailable(error: BaseException, what: str) -> str:
    """The rest of a sentence that begins with the name of a model or data set."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    kinds = " ".join(kind.__name__ for cause in causes for kind in type(cause).__mro__)
    statuses = {getattr(getattr(c, "response", None), "status_code", None) for c in causes}

    if "GatedRepo" in kinds:
        return "is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
    if "RevisionNotFound" in kinds:
        return "has no such revision on the Hugging Face Hub."
    if statuses & {401, 403, 404} or re.search("(Repository|Dataset)NotFound|HFValidation", kinds):
        return (
            f"is neither a local path nor a {what} that the Hugging Face Hub offers. Check the "
            "spelling; a private one needs `hf auth login`."
        )
    if re.search("Connect|Timeout|Offline|LocalEntryNotFound|Transport|HTTP", kinds):
        return (
            "is not a local path or in the download cache, and the Hugging Face Hub cannot be "
            "reached. Check the network and HF_HUB_OFFLINE, or give a local path."
        )
    return f"cannot be loaded: {first_line(error)}"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:400] or type(error).__name__
