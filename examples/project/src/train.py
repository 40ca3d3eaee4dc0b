"""The project's own entry point. From examples/project:  python -m src.train model=big"""

import hydra
from omegaconf import DictConfig

import trainer


@hydra.main(version_base="1.3", config_path="../configs", config_name="train")
def main(config: DictConfig) -> float | None:
    """Returns the score that a sweeper would optimise. A run that stops early may have none."""
    return trainer.run(config).metrics.get("val/accuracy")


if __name__ == "__main__":
    main()
