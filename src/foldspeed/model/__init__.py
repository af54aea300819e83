"""AlphaFold 2. Algorithm numbers are those of Jumper et al. 2021, Supplementary Methods."""

from foldspeed.model.alphafold import AlphaFold
from foldspeed.model.footprint import Footprint
from foldspeed.model.loss import AlphaFoldLoss

__all__ = ["AlphaFold", "AlphaFoldLoss", "Footprint"]
