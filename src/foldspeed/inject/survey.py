"""Which of a model's layers can be replaced, and the report of which were."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.jit import ScriptModule

from foldspeed.inject.checking import disagreement, outline
from foldspeed.inject.hosts import RULES
from foldspeed.inject.patching import original_of, rule_of


class Found(NamedTuple):
    name: str
    layer: nn.Module
    kind: str
    rule: str  # Empty if the layer must be left.
    reason: str = ""
    disagrees: bool = False


def survey(module: nn.Module) -> Iterator[Found]:
    """The layers whose structure is known. Those that are alike are checked once."""
    checks: dict[Any, str] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, ScriptModule):
            continue
        forward = original_of(layer).forward
        if not (fitting := {key: rule for key, rule in RULES.items() if layer._modules and rule.fits(layer, forward)}):
            continue
        misses = []
        for key, rule in fitting.items():
            if obstacle := "its forward has been wrapped" if "forward" in vars(layer) else rule.obstacle_in(layer):
                misses.append(Found(name, layer, rule.kind.name, "", obstacle))
                continue
            if (check := (key, outline(layer))) not in checks:
                checks[check] = disagreement(layer, rule)
            if not checks[check]:
                yield Found(name, layer, rule.kind.name, key)
                break
            misses.append(Found(name, layer, rule.kind.name, "", checks[check], True))
        else:
            yield misses[0]


@dataclass(frozen=True)
class Report:
    """By the layers' names in the model: the kind of each that was replaced, and why each other known one was left."""

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for title, layers in (("Replaced", self.replaced), ("Left", self.left)):
            lines.append(f"{title}: {len(layers)}")
            for text in dict.fromkeys(layers.values()):
                first, *rest = (name or "the module itself" for name, x in layers.items() if x == text)
                lines.append(f"  {first}{f' and {len(rest)} more' if rest else ''}: {text}")
        return "\n".join(lines)


def report(module: nn.Module) -> Report:
    """Which of a foreign model's layers run on foldspeed's ops as it is now, and why others do not. Print it."""
    found = Report({}, {})
    for x in survey(module):
        if rule_of(x.layer) and x.rule:
            found.replaced[x.name] = x.kind
        else:
            found.left[x.name] = x.reason or "`accelerate` has not been called on it"
    return found
