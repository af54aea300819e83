"""Other libraries' kernels under their own names and signatures, on any device and in any floating dtype."""

from foldspeed.compat.cuequivariance import triangle_attention, triangle_multiplicative_update
from foldspeed.compat.deepspeed import DS4Sci_EvoformerAttention

__all__ = ["DS4Sci_EvoformerAttention", "triangle_attention", "triangle_multiplicative_update"]
