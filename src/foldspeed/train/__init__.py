"""Training and fine-tuning."""

from foldspeed.train.command import train
from foldspeed.train.trainer import Trainer, learning_rate

__all__ = ["Trainer", "learning_rate", "train"]
