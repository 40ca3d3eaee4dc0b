"""When a run saves, and what it checks first."""

import time
from functools import partial
from typing import Any

import torch

from trainer.checkpoint.encoding import encode
from trainer.checkpoint.store import CheckpointStore, Peers
from trainer.config.schema import seconds_in
from trainer.errors import TrainingFailed
from trainer.runs.folder import RunFolder
from trainer.training.state import Training
from trainer.training.stopping import SLOW_DISK


class Saver:
    def __init__(self, training: Training, folder: RunFolder) -> None:
        self._training = training
        world, settings = training.engine.world, training.config.checkpoint
        peers = Peers(world.rank, partial(world.gather, group=world.saving))
        self.store = CheckpointStore(folder.checkpoints, settings.keep, peers=peers)
        self._steps = settings.every if isinstance(settings.every, int) else None
        self._seconds = seconds_in(settings.every) if isinstance(settings.every, str) else None
        self._last_save = time.monotonic()
        self._size = 0

    def is_due(self) -> bool:
        if self._steps:
            step = self._training.progress.step
            return step > 0 and step % self._steps == 0
        return bool(self._seconds and time.monotonic() - self._last_save >= self._seconds)

    def seconds_needed(self) -> float:
        return self.store.longest_write or self._size / SLOW_DISK

    def rehearse(self) -> None:
        """Finds state that cannot be stored now, and not hours into the run."""
        parts = [encode(state, name) for name, state in self._training.state_dict().items()]
        self._size = sum(tensor.nbytes for part in parts for tensor in part.tensors.values())

    def save(self) -> None:
        progress = self._training.progress
        if not self.weights_are_finite():
            raise TrainingFailed(
                f"The weights are not finite at step {progress.step}, so they were not saved. "
                "Earlier checkpoints are whole. Lower optim.lr, and resume or start again."
            )
        best_step = progress.best["step"] if progress.best else None
        self.store.save(progress.step, self._training.state_dict(), best_step)
        self._last_save = time.monotonic()

    @torch.no_grad()
    def weights_are_finite(self) -> bool:
        model, world = self._training.model, self._training.engine.world
        weights: list[Any] = [p for p in model.parameters() if p.requires_grad]
        own = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights]
        # A sum is the quickest pass that any NaN or infinity spoils. Masks may hold infinities.
        sums = [w.sum(dtype=torch.promote_types(w.dtype, torch.float32)) for w in own]
        faults = [~total.isfinite() for total in sums]
        faults += [buffer.isnan().any() for buffer in model.buffers() if buffer.is_floating_point()]
        return not world.max([float(torch.stack(faults).any())])[0]
