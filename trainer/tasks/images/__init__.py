"""The parts of the task `classify_images`."""
