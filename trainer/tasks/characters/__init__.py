"""The parts of the `char_lm` task: its text, its transformer and its attention."""
