"""train.yaml names this module in `imports`, so it is imported before any ${...} is resolved."""

from omegaconf import OmegaConf

OmegaConf.register_new_resolver("half", lambda width: width // 2, replace=True)
