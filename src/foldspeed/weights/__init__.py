"""Files of weights: DeepMind's and our own. Nothing in such a file is ever run as code."""

from foldspeed.weights.deepmind import to_deepmind
from foldspeed.weights.reading import State, find_weights, read_weights
from foldspeed.weights.stored import Format, expect_tensors, save_weights

__all__ = ["Format", "State", "expect_tensors", "find_weights", "read_weights", "save_weights", "to_deepmind"]
