"""The parts of the tasks that fine-tune a Hugging Face model, joined by `PretrainedTask`."""
