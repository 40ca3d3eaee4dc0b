"""Reads what a script with its own @hydra.main hands to `trainer.run`."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.context import ConfigContext
from trainer.config.hydra_settings import RUN_DIR, as_references, refuse_timed_folder
from trainer.config.interpolation import own_keys, resolve_node
from trainer.config.mappings import words_of
from trainer.config.overrides import TypedWord, escape
from trainer.config.references import KeyPath, reachable, texts_behind
from trainer.config.schema import OUTPUT_DIR, with_texts, without_folder


def read_call(
    given: Sequence[str] | Mapping[str, Any], context: ConfigContext
) -> tuple[list[str], ConfigContext]:
    """The words that the call equals, and the context with the facts of the script's job."""
    facts, folder = _facts_of_job(), job_folder()
    if isinstance(given, DictConfig):
        settings = _settings_in(given)
        if folder and settings.get("run_dir") in (None, escape(folder)):
            # The run takes the job's folder, unless it is resumed in its own.
            facts[RUN_DIR] = folder
            # A launcher may run a sweep's job again, and then gives it the same folder.
            if settings.get("resume") == "auto" and facts.get("hydra.mode") != "MULTIRUN":
                refuse_timed_folder(_as_written(given), RUN_DIR)
            place = {key: settings.pop(key, None) for key in ("run_dir", "resume")}
            settings = without_folder(settings, folder) | {"resume": place["resume"]}
        elif not folder and (place := OmegaConf.select(given, RUN_DIR)):  # It is a loaded file.
            facts[RUN_DIR] = str(place)
        return words_of(settings), context.with_facts(facts)
    words = words_of(given) if isinstance(given, Mapping) else list(given)
    if folder:  # Here the run's folder need not be the job's, which is what the script means.
        words = [_with_folder(word, folder) for word in words]
    return words, context.with_facts(facts)


def _with_folder(word: str, folder: str) -> str:
    def change(text: str) -> str:
        return text.replace(OUTPUT_DIR, escape(folder))

    if isinstance(word, TypedWord):
        given = word.override
        return TypedWord.of(given.sign + given.key, with_texts(given.value(), change))
    return change(word)


def job_folder() -> str | None:
    """The output folder of the Hydra job that is running; `None` outside one."""
    node: Any = HydraConfig.get() if HydraConfig.initialized() else OmegaConf.create()
    return OmegaConf.select(node, "runtime.output_dir")


def _facts_of_job() -> dict[str, Any]:
    if not HydraConfig.initialized():
        return {}
    node: Any = HydraConfig.get()
    keys = [f"job.{key}" for key in ("name", "num", "id", "config_name", "override_dirname")]
    facts = {key: OmegaConf.select(node, key) for key in (*keys, "runtime.cwd")}
    facts["runtime.choices"] = OmegaConf.to_container(node.runtime.choices)
    facts["mode"] = node.mode and node.mode.name
    return {f"hydra.{key}": value for key, value in facts.items() if value is not None}


def _as_written(config: DictConfig) -> dict[str, Any]:
    """With the `hydra` node, which Hydra takes out of a job's config."""
    written: Any = OmegaConf.to_container(config, enum_to_str=True)
    if "hydra" not in written and HydraConfig.initialized():
        written["hydra"] = OmegaConf.to_container(HydraConfig.get())
    return dict(as_references(written))


def _settings_in(config: DictConfig) -> dict[str, Any]:
    """Each value as the script sees it. What only the trainer can resolve stays as written."""
    written = _as_written(config)
    own = own_keys(written)
    written.pop("hydra", None)
    settings = _as_seen(config, written, (), written)
    needed = {key: value for key, value in settings.items() if key not in own}
    while more := (own_keys(needed) & settings.keys()) - needed.keys():
        needed |= {key: settings[key] for key in more}
    return needed


def _as_seen(node: Any, written: Any, path: KeyPath, root: dict[str, Any]) -> Any:
    seen = written.copy()
    for key, value in written.items() if isinstance(written, dict) else enumerate(written):
        place = (*path, str(key))
        if isinstance(value, dict | list):
            seen[key] = _as_seen(node[key], value, place, root)
        elif OmegaConf.is_interpolation(node, key):
            needs = reachable(root, [place])
            # The trainer picks the task's default, and knows where a variable is a number.
            is_ours = re.search("per_task:|oc.env:", texts_behind(root, place))
            if is_ours and all(each[0] in (*root, "hydra") for each in needs):
                continue
            with suppress(OmegaConfBaseException):
                seen[key] = escape(resolve_node(node[key]))
    return seen
