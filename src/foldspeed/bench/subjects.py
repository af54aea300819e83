"""Each case as something to run. Weights and inputs are random, and the same on every side."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from foldspeed.bench import kernel_peers, peer
from foldspeed.bench.records import Case, Side
from foldspeed.config import Config, preset
from foldspeed.features import Batch, prediction_features, to_device, training_features
from foldspeed.model import AlphaFold
from foldspeed.nn import EvoformerBlock, GlobalAttention, Layer
from foldspeed.nn.base import randomise
from foldspeed.ops import Ops, Residual, autocast
from foldspeed.protein.records import Alignment, Chain
from foldspeed.protein.residues import ATOMS, GAP, decode
from foldspeed.train import Trainer

_Module = TypeVar("_Module", bound=nn.Module)

# Dropout at this rate takes the time that it would, but drops nothing, so that sides can be compared.
_NO_DROPS = 1e-12


class Subject(NamedTuple):
    run: Callable[[], dict[str, Tensor]]  # -> outputs, and in training gradients.
    inputs: Sequence[Tensor]
    restore: Callable[[], object] = lambda: None  # Before each run, and not timed.


def build(case: Case, side: Side, dtype: torch.dtype) -> Subject:
    """`dtype` is what the case's precision means, or float64 for the truth."""
    torch.manual_seed(0)
    return (_model if case.subject == "model" else _layers)(case, side, dtype)


def _ops(side: Side) -> Ops:
    if side.runner in kernel_peers.PACKAGES:
        return kernel_peers.PeerOps(peer=side.runner)
    return Ops("reference" if side.runner == "openfold" else side.runner)


def _prepared(module: _Module, case: Case, side: Side, dtype: torch.dtype, step: float = 1.0) -> _Module:
    for layer in randomise(module, step=step).modules():
        if isinstance(layer, Layer):
            layer.ops = _ops(side)
    return module.to(case.device, torch.promote_types(dtype, torch.float32))


def _layers(case: Case, side: Side, dtype: torch.dtype) -> Subject:
    config, training = preset(case.preset), case.mode == "training"
    config = replace(config, msa=replace(config.msa, dropout=_NO_DROPS), pair=replace(config.pair, dropout=_NO_DROPS))
    extra = config.extra_msa
    block, columns = (
        EvoformerBlock(config.msa, config.pair),
        GlobalAttention(extra.width, extra.heads, extra.head_width),
    )
    both = _prepared(nn.ModuleDict({"block": block, "columns": columns}), case, side, dtype).train(training)
    shapes, forward = _layer(case, config, block, columns, side)
    if side.compiled and side.runner != "openfold":
        forward = torch.compile(forward, dynamic=False)

    def random(shape: Sequence[int]) -> Tensor:
        # bfloat16 holds these exactly, so the truth starts from the same numbers in every precision.
        return torch.empty(*shape, dtype=torch.bfloat16, device=case.device).normal_(generator=generator).to(dtype)

    generator = torch.Generator(case.device).manual_seed(1)
    inputs = [random(shape).requires_grad_(training) for shape in shapes]
    originals = [] if training else [x.clone() for x in inputs]
    cotangents: list[Tensor] = []
    leaves = {f"input {i}": x for i, x in enumerate(inputs)} | dict(both.named_parameters())
    gradients = {f"gradient of {name}": x for name, x in leaves.items()}  # Here, as on a GPU Python's time shows.

    def run() -> dict[str, Tensor]:
        with torch.set_grad_enabled(training), autocast(dtype, case.device):
            result = forward(*inputs)
        outputs = [result] if isinstance(result, Tensor) else list(result)
        found = {f"output {i}": x.detach() for i, x in enumerate(outputs)}
        if training:
            torch.autograd.backward(outputs, cotangents)
            found |= {name: x.grad for name, x in gradients.items() if x.grad is not None}
        return found

    def restore() -> None:
        for x in leaves.values():
            x.grad = None
        for x, original in zip(inputs, originals, strict=False):
            x.copy_(original)

    if training:
        bias: list[tuple[int, ...]] = [(config.pair.heads, case.residues, case.residues)]
        cotangents += map(random, {"block": shapes, "pair_bias": bias}.get(case.subject, shapes[:1]))
    return Subject(run, [*inputs, *cotangents], restore)


def _layer(
    case: Case, config: Config, block: EvoformerBlock, columns: GlobalAttention, side: Side
) -> tuple[list[tuple[int, ...]], Callable[..., Tensor | tuple[Tensor, Tensor]]]:
    """The shapes of the inputs, and the call as a block makes it. Forward it updates the first input in place."""
    n, s, e, own = case.residues, case.sequences, config.features.extra_rows, block.pair
    msa, pair, extra = (s, n, config.msa.width), (n, n, config.pair.width), (e, n, config.extra_msa.width)
    msa_mask, pair_mask, extra_mask = (torch.ones(shape[:2], device=case.device) for shape in (msa, pair, extra))
    whole = peer.block_like(block, config, side) if side.runner == "openfold" else block
    heads = (n, n, config.pair.heads, config.pair.head_width)

    def onto(x: Tensor) -> Residual:
        return Residual(x, inplace=True)

    def upright(layer: nn.Module, *rest: Tensor) -> Callable[..., Tensor]:
        return lambda x, *others: layer(x, *others, *rest, onto(x))

    def turned(layer: nn.Module, mask: Tensor) -> Callable[..., Tensor]:
        return lambda x: upright(layer, mask.T)(x.transpose(0, 1)).transpose(0, 1)

    layers: dict[str, tuple[list[tuple[int, ...]], Callable[..., Tensor | tuple[Tensor, Tensor]]]] = {
        "block": ([msa, pair], lambda m, z: whole(m, z, msa_mask, pair_mask, inplace=case.mode == "forward")),
        "pair_bias": ([pair], lambda z: own.starting.bias_from(z, own.starting.norm, own.starting.pair_bias)),
        "row_attention": ([msa, pair], upright(block.row_attention, msa_mask)),
        "column_attention": ([msa], turned(block.column_attention, msa_mask)),
        "global_attention": ([extra], turned(columns, extra_mask)),
        "starting_attention": ([pair], upright(own.starting, pair_mask)),
        "ending_attention": ([pair], turned(own.ending, pair_mask)),
        "outgoing_multiplication": ([pair], upright(own.outgoing, pair_mask)),
        "incoming_multiplication": ([pair], turned(own.incoming, pair_mask)),
        "outer_product_mean": ([pair, msa], lambda z, m: block.outer_product(m.transpose(0, 1), msa_mask.T, onto(z))),
        "msa_transition": ([msa], upright(block.msa_transition)),
        "pair_transition": ([pair], upright(own.transition)),
        "attention": ([heads, heads, heads, (1, heads[2], n, n)], _ops(side).attention),
    }
    return layers[case.subject]


def made_up_protein(residues: int, rows: int) -> tuple[Chain, Alignment]:
    """A random walk with a random alignment, which costs what a real protein does."""
    rng = np.random.default_rng(0)
    query = rng.integers(20, size=residues)
    aligned = np.where(rng.random((rows, residues)) < 0.5, query, rng.integers(GAP + 1, size=(rows, residues)))
    aligned[0] = query
    walk = rng.normal(scale=2.2, size=(residues, 1, 3)).cumsum(0) + rng.normal(size=(residues, len(ATOMS), 3))
    chain = Chain(decode(query), walk.astype(np.float32), np.ones(walk.shape[:2], np.float32), resolution=2.0)
    return chain, Alignment(aligned.astype(np.uint8), rng.poisson(0.1, aligned.shape).astype(np.int32))


def _model(case: Case, side: Side, dtype: torch.dtype) -> Subject:
    """One pass, from the alignment on, with all the extra rows and templates that the preset takes."""
    config = preset(case.preset)
    sizes = replace(config.features, crop=case.residues, clusters=case.sequences, recycles=0, block_deletion=False)
    model = _prepared(AlphaFold(replace(config, features=sizes)), case, side, dtype, step=0.1)
    chain, alignment = made_up_protein(case.residues, sizes.clusters + sizes.extra_rows)
    templates = [chain] * sizes.templates

    def predict() -> dict[str, Tensor]:
        with torch.no_grad(), autocast(dtype, case.device):
            out = model(
                to_device(prediction_features(alignment, sizes, templates=templates), case.device), logits=False
            )
        return {key: out[key] for key in ("atom_positions", "plddt", "single")}

    if case.mode == "forward":
        model.eval()
        return Subject(predict, [])
    trainer = Trainer(model, dtype)

    def step() -> dict[str, Tensor]:
        batch: Batch = training_features(chain, alignment, sizes, templates=templates)
        trainer.step([to_device(batch | {"dropout_seed": torch.tensor(0)}, case.device)], 1)
        return {"gradient": torch.cat([x.grad.flatten()[::97] for x in model.parameters() if x.grad is not None])}

    return Subject(step, [], model.zero_grad)
