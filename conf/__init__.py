"""The YAML groups, which Hydra reads as pkg://trainer.conf."""
