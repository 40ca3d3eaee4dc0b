"""Models and callbacks that do what trips DDP or FSDP up."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import trainer
from trainer.errors import DataError


class Odd(nn.Module):
    def __init__(self, quirk):
        super().__init__()
        self.quirk = quirk
        self.first = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4) if quirk == "batch_norm" else nn.Identity()
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.head = nn.Linear(4, 1)  # one row, so most processes get an empty shard
        if quirk == "nested":
            self.blocks = nn.ModuleList(nn.ModuleDict({"inner": each}) for each in self.blocks)
        if quirk == "tied":
            self.blocks[2].weight = self.blocks[0].weight
            self.first.bias = self.blocks[1].bias
        if quirk in ("unused", "expert"):
            self.expert = nn.Linear(4, 4)
        if quirk == "scalar":
            self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, x, index):
        x = self.norm(self.first(x))
        if self.quirk == "expert" and (chosen := index == 5).any():
            x = x + chosen[:, None] * self.expert(x)
        for depth, block in enumerate(self.blocks):
            x = x + self.through(block, x, depth, index).tanh()
        return self.head(x)[:, 0] * getattr(self, "temperature", 1)

    def through(self, block, x, depth, index):
        match self.quirk:
            case "nested":
                return block["inner"](x)
            case "twice":
                return block(block(x))
            case "recomputed":
                return checkpoint(block, x, use_reentrant=False)
            case "functional":
                return functional.linear(x, block.weight, block.bias)
            case "skipping" if depth == 1:
                return (index == 5)[:, None] * block(x) if (index == 5).any() else 0 * x
        return block(x)


class Quirky(trainer.Task):
    def __init__(self, quirk="", rows=12):
        self.quirk, self.rows = quirk, rows

    def build_model(self):
        return Odd(self.quirk)

    def dataset(self, split):
        x = torch.randn(self.rows, 4, generator=torch.Generator().manual_seed(len(split)))
        return TensorDataset(x, torch.arange(self.rows), x.sum(1).sin())

    def loss(self, model, batch):
        return functional.mse_loss(model(*batch[:2]), batch[2])

    def penalty(self, model):
        if self.quirk == "anchored":
            return (model.first.weight - torch.eye(4)).square().mean()
        return None

    def after_update(self, model):
        if self.quirk == "anchored":
            model.first.weight.mul_(1 - torch.eye(4).flip(0))

    def train_metrics(self, model, loss):
        return {"size": model.first.weight.detach().norm()}


class Norms(trainer.Callback):
    def __init__(self, main_only=False):
        self.main_only = main_only

    def on_step(self, run, loss):
        if run.is_main or not self.main_only:
            weight = run.model.first.weight
            run.log({"norm": weight.detach().norm(), "mean_grad": weight.grad.mean().item()})


class Sampler(trainer.Callback):
    def on_evaluate(self, run, metrics):
        if run.is_main:
            with torch.no_grad():
                run.model(torch.zeros(2, 4), torch.zeros(2))


class Thawing(trainer.Callback):
    """Trains a block and a part of the root only from step 3, and the head only until then."""

    def on_start(self, run):
        if run.step == 0:
            run.model.first.requires_grad_(False)
            run.model.blocks[1].requires_grad_(False)

    def on_step(self, run, loss):
        if run.step == 2:
            run.model.requires_grad_(True)
            run.model.head.requires_grad_(False)

    def on_evaluate(self, run, metrics):
        run.log({"val/size": run.model.first.weight.detach().norm()})


class Trouble(trainer.Callback):
    """Does `what` in one process at one step. Notes each process's id in the folder `pids`."""

    def __init__(self, what, rank=1, step=3, pids=None, once=None):
        self.what, self.rank, self.step, self.pids, self.once = what, rank, step, pids, once

    def on_start(self, run):
        if self.pids:
            Path(self.pids, str(os.getpid())).touch()

    def on_step(self, run, loss):
        if run.step != self.step or torch.distributed.get_rank() != self.rank:
            return
        if self.once:
            if Path(self.once).exists():
                return
            Path(self.once).touch()
        match self.what:
            case "raise":
                raise ZeroDivisionError("the user's own mistake")
            case "refuse":
                raise DataError("Row 7 is broken.")
            case "stop":
                run.stop()
            case "stall":
                Path(self.pids).with_name("stalled").touch()
                time.sleep(100)
            case "preempt":
                os.kill(os.getpid(), signal.SIGUSR2)
                os.kill(os.getppid(), signal.SIGUSR2)
                time.sleep(0.5)
            case "ctrl_c":  # as a terminal does to the launcher's group, and a scheduler to all
                os.killpg(os.getppid(), signal.SIGINT)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.5)
            case name:
                os.kill(os.getpid(), getattr(signal, name))


def callback(name, **arguments):
    given = [f"callbacks.c.{key}={value}" for key, value in arguments.items()]
    return [f"callbacks.c._target_={__name__}.{name}", *given]
