"""Adam with its state in host memory, and loss scaling for float16."""

from foldspeed.optim.adam import CPUAdam, HybridAdam
from foldspeed.optim.scaling import LossScaler

__all__ = ["CPUAdam", "HybridAdam", "LossScaler"]
