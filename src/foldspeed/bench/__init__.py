"""Time, peak memory and error of each op, a block and the whole model, beside those of stock PyTorch or OpenFold."""

from foldspeed.bench.plan import Plan, plan
from foldspeed.bench.records import OPS, Case, Report, Result, Side
from foldspeed.bench.running import run

__all__ = ["OPS", "Case", "Plan", "Report", "Result", "Side", "plan", "run"]
