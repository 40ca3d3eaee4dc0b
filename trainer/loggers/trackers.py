"""The trackers that `log.to` can name. Each is imported only when it is used."""

from collections.abc import Callable

from trainer.loggers.base import Sink, Start
from trainer.utils.instantiate import import_object

TRACKERS = {
    "tensorboard": "trainer.loggers.tensorboard.TensorBoard",
    "mlflow": "trainer.loggers.mlflow.MLflow",
}


def find_trackers(names: list[str]) -> list[Callable[[Start], Sink]]:
    trackers = [import_object(TRACKERS[name]) for name in dict.fromkeys(names)]
    for tracker in trackers:
        tracker.check()
    return trackers
