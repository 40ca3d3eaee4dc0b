"""`trainer -m`: Hydra picks and launches the jobs, and the trainer checks, names and runs them."""
