"""Notices a step whose loss or gradient norm is far above those of the steps before it."""

import math
from dataclasses import dataclass, field, replace

from trainer.parallel.world import World

STEPS_REMEMBERED = 64
FEWEST_STEPS = 8  # With fewer, the standard deviation is too uncertain to judge by.
# Those first steps are not judged, so the largest of them are compared with the others afterwards.
SUSPECTS_AMONG_THE_FIRST = 2
# On a flat curve, rounding alone would be many standard deviations.
LEAST_DEVIATION = 1e-3  # of the mean
# This many spikes within this many steps are no spikes, but a new level.
SPIKES_OF_A_SHIFT, STEPS_OF_A_SHIFT = 6, 20

# Unasked, a run reports a value only if it stands out both as it is and as a logarithm. Once a
# model knows most rows, any hard batch has a hundred times the usual loss.
NOTICED_DEVIATIONS = 10.0
NOTICED_LOG_DEVIATIONS = 4.0


@dataclass
class RecentSteps:
    """What the next step is compared with. A checkpoint holds it, by these very field names."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    # The step, loss and norm of each spike are kept apart, or one would hide the next.
    spikes: list[list[float]] = field(default_factory=list)

    def add(self, loss: float, norm: float) -> None:
        _remember(loss, self.losses)
        if math.isfinite(norm):
            _remember(norm, self.norms)

    def forget(self) -> None:
        self.losses, self.norms, self.spikes = [], [], []


@dataclass(frozen=True)
class Spike:
    what: str
    value: float
    usual: float  # The mean of the recent values.
    deviations: float
    is_skipped: bool

    def __str__(self) -> str:
        return (
            f"its {self.what} of {self.value:.4g} is {self.deviations:,.1f} standard deviations "
            f"above the recent mean of {self.usual:.4g}"
        )


@dataclass(frozen=True)
class SpikeWatch:
    recent: RecentSteps
    skip_above: float | None  # This is train.skip_spikes.
    world: World
    usual_rows: int

    def judge(self, step: int, loss: float, norm: float, rows: int) -> Spike | None:
        """Takes in a step whose loss is finite. Its gradient may have overflowed."""
        recent = self.recent
        if self.skip_above:  # Ranks on unlike hardware may round a norm differently.
            loss, norm = self.world.max([loss, norm])
        if rows < self.usual_rows:
            return self._judge_short(loss, norm, math.sqrt(rows / self.usual_rows))
        spike = self._spike_of(loss, norm)
        if spike is None:
            recent.add(loss, norm)
            return None

        recent.spikes = [each for each in recent.spikes if each[0] > step - STEPS_OF_A_SHIFT]
        recent.spikes.append([step, loss, norm])
        if len(recent.spikes) < SPIKES_OF_A_SHIFT:
            return spike
        for _, shifted_loss, shifted_norm in recent.spikes:
            recent.add(shifted_loss, shifted_norm)
        recent.spikes = []
        return None

    def _judge_short(self, loss: float, norm: float, damping: float) -> Spike | None:
        """An epoch's last step averages fewer rows, so it is noisier, and no measure for others."""
        if not (losses := self.recent.losses):
            return None
        mean = sum(losses) / len(losses)
        damped = self._spike_of(mean + (loss - mean) * damping, norm * damping)
        return damped and replace(damped, value=loss if damped.what == "loss" else norm)

    def _spike_of(self, loss: float, norm: float) -> Spike | None:
        spike = self._spike_in("loss", loss, self.recent.losses)
        if spike and spike.is_skipped:
            return spike
        of_norm = self._spike_in("gradient norm", norm, self.recent.norms)
        return of_norm if of_norm and (of_norm.is_skipped or not spike) else spike

    def _spike_in(self, what: str, value: float, recent: list[float]) -> Spike | None:
        if len(recent) < FEWEST_STEPS or not math.isfinite(value):
            return None
        if self.skip_above is None:
            # This is the quick way out: none of 64 values is 10 deviations above their mean.
            for each in reversed(recent):
                if value <= each:
                    return None
        deviations = _deviations_above(value, recent)
        is_skipped = self.skip_above is not None and deviations > self.skip_above
        if is_skipped or _is_noticed(value, recent):
            return Spike(what, value, sum(recent) / len(recent), deviations, is_skipped)
        return None


def _remember(value: float, recent: list[float]) -> None:
    recent.append(value)
    if len(recent) == FEWEST_STEPS:  # A spike among them would hide all others while it is kept.
        usual = sorted(recent)[:-SUSPECTS_AMONG_THE_FIRST]
        recent[:] = [each for each in recent if not _is_noticed(each, usual)]
    del recent[:-STEPS_REMEMBERED]


def _is_noticed(value: float, recent: list[float]) -> bool:
    is_far = _deviations_above(value, recent) > NOTICED_DEVIATIONS
    return is_far and _stands_out_in_logs(value, recent)


def _deviations_above(value: float, recent: list[float]) -> float:
    mean = sum(recent) / len(recent)
    deviation = math.dist(recent, [mean] * len(recent)) / math.sqrt(len(recent) - 1)
    return (value - mean) / (max(deviation, LEAST_DEVIATION * abs(mean)) or math.nan)


def _stands_out_in_logs(value: float, recent: list[float]) -> bool:
    if min(recent) < 0:
        return True
    logs = [math.log(each) for each in recent if each]
    return len(logs) > 1 and _deviations_above(math.log(value), logs) > NOTICED_LOG_DEVIATIONS
