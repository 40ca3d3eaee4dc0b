"""What each of two gloo processes runs for test_two_processes.py: RANK FOLDER."""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from tests.optim.helpers import Net, loss_of, take_step, weights
from trainer import initialize_optimizer
from trainer.errors import ConfigError
from trainer.optim import ChildTuningAdamW, GradientMerge, build_optimizer, calculate_fisher
from trainer.optim.state import NamedOptimizerState
from trainer.registry import OPTIMIZERS

PASSES, K_STEPS = 5, 3
EVERY_OPTIMIZER = {
    f"{entry.source}:{entry.name}": {"name": f"{entry.source}:{entry.name}", "lr": 0.02}
    for entry in OPTIMIZERS.entries()
}
EVERY_OPTIMIZER["torch:LBFGS"] |= {"max_iter": 2, "line_search_fn": "strong_wolfe"}
EVERY_OPTIMIZER["local:AdagradWithGradClip"] |= {"grad_clip": 0.03, "weight_decay": 0.1}
EVERY_OPTIMIZER["local:FusedRAdam"] |= {"weight_decay": 0.1}


def rows(rank, index):
    return torch.tensor([index + rank, 3 * index + 2 * rank]) % Net.vocabulary


def merge_gradients(rank):
    model, reductions = DistributedDataParallel(Net()), []

    def count_and_average(_, bucket):
        reductions.append(bucket.index())
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, count_and_average)
    scaler = torch.amp.GradScaler("cpu")
    merged = GradientMerge(torch.optim.SGD(model.parameters(), lr=0.1), K_STEPS, scaler=scaler)
    for index in range(PASSES):
        with merged.no_sync(model):
            scaler.scale(loss_of(model, rows(rank, index))).backward()
        merged.step()
        merged.zero_grad()

    states = [None, None]
    dist.all_gather_object(states, merged.state_dict())
    try:
        merged.load_state_dict(states[1 - rank])
        refusal = None
    except ConfigError as error:
        refusal = str(error)
    merged.load_state_dict(states[rank])
    merged.flush()
    return {"weights": weights(model.module), "reductions": len(reductions), "refusal": refusal}


def haystack(rank, distributed=True, use_amp=None):
    model = Net()
    model.unused = torch.nn.Linear(1, 1)
    wrapped, optimizer, scheduler = initialize_optimizer(
        model, 3, 1, "cpu", 0.1, {"name": "SGD"}, None, distributed, 1, rank, use_amp
    )
    for index in range(3):
        tokens = rows(rank, index) if distributed else torch.cat([rows(0, index), rows(1, index)])
        optimizer.scaler.scale(loss_of(wrapped, tokens)).backward()
        optimizer.scaler.step(optimizer)
        optimizer.scaler.update()
        scheduler.step()
        optimizer.zero_grad()
    return {"weights": weights(model), "vocabulary": wrapped.vocabulary}


def child_tuning(rank, mode):
    model = DistributedDataParallel(Net())
    torch.manual_seed(rank)
    optimizer = ChildTuningAdamW(model.parameters(), mode=mode, reserve_p=0.3)
    if mode == "ChildTuning-D":
        optimizer.set_gradient_mask(calculate_fisher(model, [rows(rank, 0)], loss_of, 0.3))
    for index in range(3):
        optimizer.zero_grad()
        loss_of(model, rows(rank, index)).backward()
        optimizer.step()
    return weights(model.module)


def whole(tree):
    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def train_and_resume(opts, mesh=None):
    """Sharded if there is a mesh. Halfway, a new optimizer takes over from the gathered state."""
    model = Net(sparse=opts["name"] == "torch:SparseAdam")
    for module in [*model.blocks, model] if mesh else []:
        fully_shard(module, mesh=mesh)
    saved = None
    for steps in (2, 5 if "RAdam" in opts["name"] else 1):  # RAdam changes course at step 6
        optimizer = build_optimizer(model, opts)
        if saved:
            NamedOptimizerState(model, optimizer).load_state_dict(saved)
        for _ in range(steps):
            take_step(model, optimizer)
        saved = whole(NamedOptimizerState(model, optimizer).state_dict())
    return whole(weights(model))


def shard_every_optimizer():
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for name, opts in EVERY_OPTIMIZER.items():
        try:
            results[name] = train_and_resume(opts, mesh)
        except Exception as error:
            results[name] = repr(error)
    return results


def main(rank, folder):
    limit = datetime.timedelta(seconds=60)
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, limit, world_size=2, rank=rank)
    results = {
        "merge": merge_gradients(rank),
        "haystack": {level: haystack(rank, use_amp=level) for level in ("O0", "O1")},
        "child_tuning": [child_tuning(rank, f"ChildTuning-{mode}") for mode in "FD"],
        "sharded": shard_every_optimizer(),
    }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
