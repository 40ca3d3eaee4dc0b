"""Learning-rate schedules, for the trainer and for your own loop."""

from trainer.schedulers.build import build_scheduler

__all__ = ["build_scheduler"]
