"""Run an oracle case through the model, and write the arrays that the oracle's compare.py reads."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import foldspeed as fs
from foldspeed.features import to_device
from foldspeed.model.loss.geometry import backbone_fape
from foldspeed.model.loss.violations import violations
from foldspeed.weights import to_deepmind

OUTPUTS = ("atom_positions", "single", "pair", "distogram_logits", "pae_logits", "plddt_logits", "plddt", "pae", "ptm")
# The oracle's name for each layer of a block, ours, and whether ours sees its input transposed.
LAYERS = [
    ("msa_row_attention_with_pair_bias", "row_attention", False),
    ("msa_column_attention", "column_attention", True),
    ("msa_transition", "msa_transition", True),
    ("outer_product_mean", "outer_product", False),
    ("triangle_multiplication_outgoing", "pair.outgoing", False),
    ("triangle_multiplication_incoming", "pair.incoming", True),
    ("triangle_attention_starting_node", "pair.starting", False),
    ("triangle_attention_ending_node", "pair.ending", True),
    ("pair_transition", "pair.transition", False),
]


def batch_of(case: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    arrays = {key.partition("/")[2]: case[key] for key in case if key.startswith(("feat/", "label/"))}
    return {
        key: torch.from_numpy(x.astype(np.int64 if x.dtype.kind == "i" else np.float32)) for key, x in arrays.items()
    }


def tap(model: fs.AlphaFold, found: dict[str, Tensor]) -> list[Any]:
    """Hooks that copy what the oracle records on the way, under the number of the call."""
    calls: Counter[str] = Counter()

    def record(key: str, x: Tensor) -> None:
        found[f"inter/pass{calls[key]}/{key}"] = x.detach().clone()
        calls[key] += 1

    def before(name: str, **picks: Callable[..., Tensor]) -> Any:
        def hook(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            for key, pick in picks.items():
                record(key, pick(*inputs))

        return model.get_submodule(name).register_forward_pre_hook(hook)

    def after(name: str, key: str, part: Any = None) -> Any:
        return model.get_submodule(name).register_forward_hook(
            lambda _, __, result: record(key, result if part is None else result[part])
        )

    def update(name: str, key: str, transposed: bool) -> Any:
        """A block asks its layers for the sum, so the layer is run once more without its residual."""

        def pick(*inputs: Any) -> Tensor:
            with torch.no_grad():
                result = model.get_submodule(name).forward(*inputs[:-1])
            return result.transpose(0, 1) if transposed else result

        return before(name, **{key: pick})

    return [
        after("recycling", "embedded_pair", 1),
        before("extra_msa", templated_pair=lambda batch, pair, *_: pair),
        update("extra_msa.stack.blocks.0.column_attention", "extra_block0/global_attention", True),
        after("extra_msa.stack.blocks.0", "extra_block0/msa", 0),
        before("evoformer", embedded_msa=lambda msa, *_: msa, extra_stack_pair=lambda _, pair, *__: pair),
        *(update(f"evoformer.blocks.0.{ours}", f"block0/{theirs}", transposed) for theirs, ours, transposed in LAYERS),
        *(
            after(f"evoformer.blocks.{i}", f"block{i}/{key}", j)
            for i in (0, 23)
            for j, key in enumerate(("msa", "pair"))
        ),
        before("structure", single=lambda single, *_: single, pair=lambda _, pair, *__: pair),
        after("structure.attention", "structure0/point_attention"),
        after("structure", "atom_positions", "atom_positions"),
    ]


def run_case(case: Mapping[str, np.ndarray], model: fs.AlphaFold) -> dict[str, np.ndarray]:
    batch, found = to_device(batch_of(case), model.device), dict[str, Tensor]()
    labelled, hooks = "all_atom_positions" in batch, tap(model, found)
    with torch.set_grad_enabled(labelled):
        out = model.eval()(batch)
    for hook in hooks:
        hook.remove()
    found |= {f"out/{key}": out[key] for key in (*OUTPUTS, "iptm") if key in out}
    found |= {f"inter/{key}": out[key] for key in ("masked_msa_logits", "resolved_logits")}
    if labelled:
        total, terms = fs.AlphaFoldLoss(model.config)(out, batch)
        found |= {f"loss/{name}": term for name, term in (terms | {"total": total}).items()}
        found |= {f"inter/loss/{name}": part for name, part in violations(out["atom14_positions"], batch).items()}
        found["inter/loss/backbone_fape_unclamped"] = backbone_fape(
            out, batch | {"use_clamped_fape": total.new_zeros(())}
        )
        names, parameters = zip(*model.named_parameters(), strict=True)
        gradients = dict(zip(names, torch.autograd.grad(total, parameters), strict=True))
        found |= {f"grad/{name}": x for name, x in to_deepmind(gradients, model.config).items()}
    # Of the optional arrays, only the names of those that the case holds are looked at.
    return {
        key: x.detach().float().cpu().numpy()
        for key, x in found.items()
        if key.startswith(("out/", "loss/")) or key in case
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("case", "params", "results"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--backend", default="auto", choices=fs.ops.BACKENDS)
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    try:
        device = fs.ops.device_for(args.device, args.backend)
        case, model = np.load(args.case), fs.accelerate(fs.AlphaFold.from_file(args.params).to(device), args.backend)
    except (fs.FoldspeedError, OSError) as error:
        parser.exit(1, f"{error}\n")
    if (wanted := json.loads(case["meta"].item())["model"]) != model.config.name:
        parser.exit(1, f"{args.case} needs the parameters of {wanted}, but {args.params} holds {model.config.name}.\n")
    print(f"Running {args.case} on {fs.ops.choose(args.backend, device)}")
    with args.results.open("wb") as file:
        np.savez(file, **run_case(case, model))


if __name__ == "__main__":
    main()
