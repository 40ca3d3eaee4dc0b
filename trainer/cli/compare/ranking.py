"""Picks the metric, puts runs that differ only by seed together, and ranks them."""

import json
import statistics
from collections import Counter
from dataclasses import dataclass
from typing import Any

from trainer.cli.compare.reading import ComparedRun, RunScore
from trainer.config.roles import Role
from trainer.config.schema import DIRECTIONS, has_role
from trainer.errors import ConfigError, did_you_mean


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only by seed."""

    runs: list[ComparedRun]
    scores: list[RunScore]

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    def values(self, which: str) -> list[float]:
        """The "best" or "last" of each run. Failed runs count only where there are no others."""
        pairs = zip(self.runs, self.scores, strict=True)
        sound = [score for run, score in pairs if run.status != "failed"] or self.scores
        return [value for score in sound if (value := getattr(score, which)) is not None]

    def final_values(self, metric: str) -> list[float]:
        """The summary's value, of each run that has one."""
        values = (run.summary.metrics.get(metric) for run in self.runs)
        return [value for value in values if isinstance(value, int | float)]


@dataclass(frozen=True)
class Ranking:
    metric: str
    mode: str
    groups: list[SeedGroup]  # The best comes first.
    differing: list[str]  # These settings are not the same in all runs.

    @classmethod
    def of(cls, runs: list[ComparedRun], metric: str | None, mode: str | None) -> "Ranking":
        metric, mode = _choose_metric(runs, metric, mode)
        groups = [
            SeedGroup(each, [run.score(metric, mode) for run in each]) for each in _by_seed(runs)
        ]

        def sort_key(group: SeedGroup) -> tuple[bool, float, float]:
            values, sign = group.values("best"), 1 if mode == "min" else -1
            failed = statistics.fmean(run.status == "failed" for run in group.runs)
            return not values, failed, sign * statistics.fmean(values or [0])

        keys = dict.fromkeys(key for run in runs for key in _without_launch_only(run.settings))
        differing = [k for k in keys if len({_canonical(run.settings.get(k)) for run in runs}) > 1]
        return cls(metric, mode, sorted(groups, key=sort_key), differing)

    @property
    def distinguishing(self) -> list[str]:
        """The settings that tell the groups apart, without those that come with a name."""
        return [key for key in self.differing if key != "seed" and not self._comes_with_name(key)]

    def by_name(self) -> dict[str, dict[str, Any]]:
        """The settings that come with each optimizer, task and so on, such as SGD's momentum."""
        found: dict[str, dict[str, Any]] = {}
        for key in filter(self._comes_with_name, self.differing):
            for group in self.groups:
                name = group.settings.get(name_key := _name_key(key))
                if (value := group.settings.get(key)) is not None:
                    found.setdefault(f"{name_key}={name}", {})[key] = value
        return found

    def _comes_with_name(self, key: str) -> bool:
        name = _name_key(key)
        if key in (name, "optim.lr") or name not in self.differing:
            return False
        settings = [group.settings for group in self.groups]
        pairs = {(_canonical(each.get(name)), _canonical(each.get(key))) for each in settings}
        return len(pairs) == len(dict(pairs))  # Each name goes with one value.


def _choose_metric(
    runs: list[ComparedRun], metric: str | None, mode: str | None
) -> tuple[str, str]:
    monitors = [run.summary.monitor for run in runs if run.summary.monitor]
    counts = Counter((each["metric"], each["mode"]) for each in monitors).most_common()
    if metric is None:
        is_evaluated = any(key.startswith("val/") for run in runs for key in run.summary.metrics)
        metric = counts[0][0][0] if counts and is_evaluated else "train/loss"
    else:
        known = sorted({key for run in runs for each in run.records for key in each} - {"step"})
        if metric.startswith("test/") and metric not in known:
            raise ConfigError(
                "Runs are not ranked by their test scores, which would then no longer be fair. "
                f"Use --metric val/{metric.removeprefix('test/')}, and {metric} is shown beside it."
            )
        if metric not in known and (metric := f"val/{metric}") not in known:
            given = metric.removeprefix("val/")
            raise ConfigError(
                f"No run has the metric {given}.{did_you_mean(metric, known)} "
                f"They have: {', '.join(known) or 'none yet'}."
            )
    monitored = next((way for (name, way), _ in counts if name == metric), None)
    if not (mode := mode or monitored or DIRECTIONS.get(metric.rpartition("/")[2])):
        raise ConfigError(f"Is a higher {metric} better? Add --mode max, or --mode min.")
    return metric, mode


def _by_seed(runs: list[ComparedRun]) -> list[list[ComparedRun]]:
    groups: dict[tuple[str, int], list[ComparedRun]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for run in runs:
        settings = _without_launch_only(run.settings)
        rest = _canonical({k: v for k, v in settings.items() if k != "seed" and v is not None})
        # A repeat with the same seed is no new sample, and would make the spread look small.
        seen[key := (rest, _canonical(run.settings.get("seed")))] += 1
        groups.setdefault((rest, seen[key]), []).append(run)
    return list(groups.values())


def _without_launch_only(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not has_role(key, Role.LAUNCH_ONLY)}


def _name_key(key: str) -> str:
    return f"{key.partition('.')[0]}.name"


def _canonical(value: Any) -> str:
    """A text that is the same for equal values, such as 1 and 1.0."""
    same = json.loads(json.dumps(value, default=str), parse_float=_without_fraction)
    return json.dumps(same, sort_keys=True)


def _without_fraction(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number
