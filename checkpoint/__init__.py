"""Checkpoints in safetensors and JSON: checksummed, written in the background, never pickled."""

from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.weights import load_weights

__all__ = ["CheckpointStore", "load_weights"]
