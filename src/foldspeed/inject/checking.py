"""Hosts change. So a rule is trusted only once it has given a layer's own results, on a copy with random weights."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from foldspeed.inject.patching import original_of, unpatch
from foldspeed.inject.rules import Parts, Rule, parameters_of
from foldspeed.ops import Ops
from foldspeed.ops.comparison import relative_errors

_LIMIT, _LIMIT_IN_TF32 = 1e-4, 1e-2
_FOR_GRADIENTS = 50  # One ReLU input that rounds across zero is a large share of so few.
_IN_PLACE = {"inplace_safe": True, "_add_with_inplace": True}


def outline(layer: nn.Module) -> tuple[Any, ...]:
    """All that a check of the layer depends on."""
    return tuple(
        (
            path,
            original_of(part),
            *((name, x.shape) for name, x in part.named_parameters(recurse=False)),
            *(
                (name, x)
                for name, x in vars(part).items()
                if isinstance(x, bool | int | float | str) and name != "training"
            ),
        )
        for path, part in layer.named_modules()
    )


def disagreement(layer: nn.Module, rule: Rule) -> str:
    """How the rule's results differ from the layer's, or nothing. It changes neither the layer nor the random state."""
    device = next(layer.parameters()).device
    device = device if device.type == "cuda" else torch.device("cpu")  # A host's norm may run only on a GPU.
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False), warnings.catch_warnings(), device:
        warnings.simplefilter("ignore")
        try:
            twin = _randomised(layer, device, generator)
            parts = Parts(twin, rule, Ops("reference"))
            if len({parts.eps(role) for role in ("norm", "product_norm") if parts.get(role)}) > 1:
                return "its two norms differ in eps"
            inputs = _inputs(parts, device, generator)
            for switches, is_training in _trials(rule, parameters_of(type(twin).forward)):
                if miss := _compare(twin.train(is_training), parts, inputs | switches, device):
                    return (
                        f"it differs from its original{''.join(f' with {x}={y}' for x, y in switches.items())}: {miss}"
                    )
        except Exception as error:  # Whatever the host may raise.
            return f"it could not be checked against its original ({type(error).__name__}: {str(error)[:200]})"
    return ""


def _noise(shape: Any, device: torch.device, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _randomised(layer: nn.Module, device: torch.device, generator: torch.Generator) -> nn.Module:
    stand_ins: dict[int, Any] = {}
    for x in layer.parameters():
        noise = _noise(x.shape, device, generator)
        stand_ins[id(x)] = nn.Parameter(noise * x.shape[-1] ** -0.5 if x.ndim > 1 else 0.5 + 0.3 * noise)
    # The copy is called by its `forward`, so the layer's own hooks need not be copied.
    stand_ins |= {id(x): type(x)() for name, x in vars(layer).items() if "hooks" in name and isinstance(x, dict)}
    unpatch(twin := copy.deepcopy(layer, stand_ins))
    return twin


def _inputs(parts: Parts, device: torch.device, generator: torch.Generator) -> dict[str, Any]:
    inputs = {}
    for role, shape in parts.rule.kind.example(parts).items():
        if isinstance(name := parts.rule.inputs.get(role), str):
            inputs[name] = x = _noise(shape, device, generator)
            if role == "mask":  # Hosts differ on a row that is all masked, which reaches no result.
                x[..., 0] = x[..., 0, :] = 1
                inputs[name] = x > -0.5 if name.endswith("attention_mask") else (x > -0.5).float()
    return inputs


def _trials(rule: Rule, defaults: dict[str, Any]) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each switch is turned, in case it changes the result, but for those that would load another kernel."""
    yield from (({}, True), ({}, False))
    for name, value in defaults.items():
        if isinstance(value, bool) and name not in rule.unless and not name.lstrip("_").startswith("use_"):
            yield {name: not value}, False
    if all(name in defaults for name in _IN_PLACE):
        yield _IN_PLACE, False


def _compare(twin: nn.Module, parts: Parts, inputs: dict[str, Any], device: torch.device) -> str:
    names, sides = parameters_of(type(twin).forward), []
    for run in (lambda x: type(twin).forward(twin, **x), parts.call):
        own = {name: x.clone() if isinstance(x, Tensor) else x for name, x in (names | inputs).items()}
        data = [x for name, x in own.items() if isinstance(x, Tensor) and name != parts.rule.inputs.get("mask")]
        leaves = [*(x.requires_grad_(twin.training) for x in data), *twin.parameters()]
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.set_grad_enabled(twin.training):
            sides.append(results := {"its output": run(own)})
        if _IN_PLACE.keys() <= inputs.keys():  # One flag alone only allows it.
            results["its input afterwards"] = torch.cat([x.detach().flatten() for x in data])
        if twin.training:
            out = results["its output"]
            cotangent = _noise(out.shape, device, torch.Generator().manual_seed(1))
            gradients = torch.autograd.grad(out, leaves, cotangent, materialize_grads=True)
            results["its gradient"] = torch.cat([x.flatten() for x in gradients])
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    limit = _LIMIT_IN_TF32 if library.matmul.fp32_precision in ("tf32", "bf16") else _LIMIT
    for name, error in relative_errors(sides[1], sides[0]).items():
        if not error <= limit * (_FOR_GRADIENTS if name == "its gradient" else 1):
            return f"{name} is off by {error:.1e}"
    return ""
