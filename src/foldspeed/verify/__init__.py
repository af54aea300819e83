"""The self-test: every op of every backend that this machine has, and then a whole block, against float64."""

from foldspeed.verify.checks import Check, Outcome
from foldspeed.verify.planning import Plan, has_passed, plan, run

__all__ = ["Check", "Outcome", "Plan", "has_passed", "plan", "run"]
