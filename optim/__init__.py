"""Optimizers and parameter groups, for the trainer and for your own loop."""

from trainer.optim.adagrad_clip import AdagradWithGradClip
from trainer.optim.bert_adamw import BertAdamW
from trainer.optim.build import build_optimizer
from trainer.optim.child_tuning import ChildTuningAdamW
from trainer.optim.fisher import calculate_fisher
from trainer.optim.gradient_merge import GradientMerge
from trainer.optim.radam import FusedRAdam

__all__ = [
    "AdagradWithGradClip",
    "BertAdamW",
    "ChildTuningAdamW",
    "FusedRAdam",
    "GradientMerge",
    "build_optimizer",
    "calculate_fisher",
]
