"""The parts of the task `dpo`."""
