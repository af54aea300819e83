"""One model over many devices: axial, data, ZeRO and tensor parallelism, their checkpoints, and starting the ranks."""

from foldspeed.parallel.checkpoint import load_checkpoint, save_checkpoint
from foldspeed.parallel.optimizers import shard_optimizer
from foldspeed.parallel.wrapper import Parallel, clip_grad_norm_, full_state_dict, parallelize

__all__ = [
    "Parallel",
    "clip_grad_norm_",
    "full_state_dict",
    "load_checkpoint",
    "parallelize",
    "save_checkpoint",
    "shard_optimizer",
]
