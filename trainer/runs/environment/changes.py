"""Names what differs between the environment that saved a checkpoint and the present one.

A checkpoint of release 0.1.0 has no environment, and so nothing differs.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from trainer.runs.environment.code import WHOLE_MODULE, Checksums
from trainer.runs.environment.git import short_commit
from trainer.utils.console import log
from trainer.utils.formatting import shown

MOST_NAMED = 10


def warn_of_other_code(then: Mapping[str, Any], now: Mapping[str, Any], step: int) -> None:
    if not then:
        return
    old, new = _minor_version(then), _minor_version(now)
    if old != new and then["code"]:
        log.warning("Your code ran on Python %s, so on %s changes to it go unnoticed.", old, new)
    elif changed := changed_definitions(then["code"], now["code"]):
        log.warning(
            "Your code has changed since step %d was saved: %s. The run goes on with the new code, "
            "so its result may differ from an uninterrupted run's.",
            *(step, in_brief(changed)),
        )
    if then["git"] and now["git"] and then["git"]["commit"] != now["git"]["commit"]:
        commits = (short_commit(each["git"]) for each in (then, now))
        log.warning("Step %d was saved at the git commit %s (now %s).", step, *commits)


def warn_of_outdated_result(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """For a complete run that is asked for again, as when a cell or a sweep is repeated."""
    is_comparable = then and _minor_version(then) == _minor_version(now)
    if is_comparable and (changed := changed_definitions(then["code"], now["code"])):
        log.warning(
            "Your code has changed since this run ended: %s. Its result is that of the old code. "
            "To train the new code, choose another run_dir.",
            in_brief(changed),
        )


def _minor_version(environment: Mapping[str, Any]) -> str:
    return ".".join(environment["python"].split(".")[:2])


def changed_definitions(old: Checksums, new: Checksums) -> list[str]:
    """Definitions are matched by name, so that one may move to another module.

    One that only one side reaches is no change in itself: its caller or the config has changed.
    But a method that comes or goes is, since the trainer may be its caller.
    """
    before, after = _by_name(old), _by_name(new)
    changed = []
    for name in sorted(before.keys() | after.keys()):
        owner = "" if name.startswith(WHOLE_MODULE) else name.rpartition(".")[0]
        then, now = (set(each.get(name, {}).values()) for each in (before, after))
        if then - now and now - then:
            changed += [_label(name, m) for m, value in after[name].items() if value not in then]
        elif not (then and now) and owner in before and owner in after:
            module = next(iter(after[owner]))
            changed.append(f"{_label(name, module)} ({'new' if now else 'removed'})")
    return changed


def other_versions(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """The old and the new version of each package that both have."""
    return {name: (v, new[name]) for name, v in old.items() if new.get(name, v) != v}


def other_device(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Only the device that computes is compared, since a GPU's host does not change its numbers."""
    if not then or not now:
        return []
    old, new = (each["hardware"]["gpu"] or each["hardware"]["cpu"] for each in (then, now))
    kinds = [each["hardware"]["device"] for each in (then, now)]
    if old == new and kinds[0] == kinds[1]:
        return []
    return [f"{kinds[0]} {shown(old)} (now {kinds[1]} {shown(new)})"]


def in_brief(items: list[str]) -> str:
    more = f" and {len(items) - MOST_NAMED} more" if len(items) > MOST_NAMED else ""
    return ", ".join(items[:MOST_NAMED]) + more


def _by_name(checksums: Checksums) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for module, definitions in checksums.items():
        for name, checksum in definitions.items():
            found[f"{WHOLE_MODULE}{module}" if name == WHOLE_MODULE else name][module] = checksum
    return dict(found)


def _label(name: str, module: str) -> str:
    if name.startswith(WHOLE_MODULE):
        return f"the module {shown(module)}"
    return shown(name if module == "__main__" else f"{module}.{name}")
