"""The loop and what it drives: steps, evaluations, records and saves."""
