"""OpenFold's Evoformer block, from the `openfold3` package, set up to compute what ours does."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from foldspeed.bench.records import Side
from foldspeed.config import Config
from foldspeed.nn import EvoformerBlock
from foldspeed.weights.openfold import ATTENTION, multiplication

INSTALL = "pip install --no-deps openfold3==0.5.0 && pip install ml-collections scipy biotite"

_TRIANGLE_ATTENTION = ATTENTION | {"layer_norm": "norm", "linear_z": "pair_bias"}
_TRANSITION = {"layer_norm": "norm", "transition_mlp.layers.0.0": "expand", "transition_mlp.linear_out": "contract"}


# Their layer, ours, and the names of the parts of each.
_LAYERS = (
    (
        "msa_att_row",
        "row_attention",
        ATTENTION | {"layer_norm_m": "norm", "layer_norm_z": "pair_norm", "linear_z": "pair_bias"},
    ),
    ("msa_att_col._msa_att", "column_attention", ATTENTION | {"layer_norm_m": "norm"}),
    ("msa_transition", "msa_transition", _TRANSITION),
    (
        "outer_product_mean",
        "outer_product",
        {"layer_norm": "norm", "linear_1": "left", "linear_2": "right", "linear_out": "output"},
    ),
    ("pair_stack.tri_mul_out", "pair.outgoing", multiplication("left", "right")),
    ("pair_stack.tri_mul_in", "pair.incoming", multiplication("right", "left")),
    ("pair_stack.tri_att_start", "pair.starting", _TRIANGLE_ATTENTION),
    ("pair_stack.tri_att_end", "pair.ending", _TRIANGLE_ATTENTION),
    ("pair_stack.pair_transition", "pair.transition", _TRANSITION),
)


def version() -> str | None:
    return importlib.metadata.version("openfold3") if importlib.util.find_spec("openfold3") else None


def block_like(ours: EvoformerBlock, config: Config, side: Side) -> Callable[..., tuple[Tensor, Tensor]]:
    """It has the very parameters of `ours`, and is called as `ours` is."""
    evoformer = importlib.import_module("openfold3.core.model.latent.evoformer")
    block: nn.Module = evoformer.EvoformerBlock(
        c_m=config.msa.width,
        c_z=config.pair.width,
        c_hidden_msa_att=config.msa.head_width,
        c_hidden_opm=config.msa.outer_width,
        c_hidden_mul=config.pair.triangle_width,
        c_hidden_pair_att=config.pair.head_width,
        no_heads_msa=config.msa.heads,
        no_heads_pair=config.pair.heads,
        transition_type="relu",
        transition_n=config.msa.transition_factor,
        msa_dropout=config.msa.dropout,
        pair_dropout=config.pair.dropout,
        no_column_attention=False,
        opm_first=False,
        fuse_projection_weights=False,
        inf=1e9,
        eps=1e-8,
    ).train(ours.training)
    for their_layer, our_layer, parts in _LAYERS:
        for their_part, our_part in parts.items():
            to, source = (
                block.get_submodule(f"{their_layer}.{their_part}"),
                ours.get_submodule(f"{our_layer}.{our_part}"),
            )
            to.weight, to.bias = source.weight, source.bias
    # AlphaFold 3 turned this layer's bias round.
    block.get_submodule("pair_stack.tri_att_end").register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"transpose_bias": False}), with_kwargs=True
    )
    forward: Any = torch.compile(block, dynamic=False) if side.compiled else block

    def call(*tensors: Tensor, inplace: bool) -> tuple[Tensor, Tensor]:
        return forward(*tensors, chunk_size=side.chunk, inplace_safe=inplace and bool(side.chunk), _mask_trans=False)

    return call
