"""What the tasks that fine-tune a Hugging Face model share."""
