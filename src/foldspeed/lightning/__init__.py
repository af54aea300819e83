"""foldspeed under Lightning's Trainer. Importing this registers `strategy="foldspeed"`."""

from foldspeed.lightning.alphafold import AlphaFoldModule
from foldspeed.lightning.precision import FoldspeedPrecision
from foldspeed.lightning.strategy import FoldspeedStrategy

__all__ = ["AlphaFoldModule", "FoldspeedPrecision", "FoldspeedStrategy"]
