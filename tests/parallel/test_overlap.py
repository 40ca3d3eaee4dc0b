"""A DDP step's small messages travel while it computes."""

import torch.distributed as dist

from tests import toys
from tests.parallel.group import SGD, in_group


def test_only_the_decision_to_stop_is_waited_for_at_once(tmp_path):
    def work():
        events = []

        class Watched(toys.Tagging):
            def loss(self, model, batch):
                events.append("forward")
                loss = super().loss(model, batch)
                loss.register_hook(lambda _: events.append("backward"))
                return loss

            def after_update(self, model):
                events.append("update")

        class Noted:
            def __init__(self, name, real):
                events.append(name)
                self.real = real

            def wait(self):
                events.append("wait")
                self.real.wait()

        send, reduce = dist.all_to_all_single, dist.all_reduce
        dist.all_to_all_single = lambda *args, **options: Noted("send", send(*args, **options))
        dist.all_reduce = lambda *args, **options: Noted("reduce", reduce(*args, **options))
        words = [*SGD, "parallel=ddp", "train.steps=3", "train.batch_size=8", "log.every=9"]
        toys.train_object(Watched(masked=(), val_rows=0), tmp_path, *words)
        return " ".join(events).split("update")[2].split()

    vote, weight, loss = ["send", "wait"], ["send", "forward", "wait"], ["send", "backward", "wait"]
    assert in_group(2, work) == [vote + weight + loss] * 2
