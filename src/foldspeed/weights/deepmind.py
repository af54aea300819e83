"""DeepMind's names and layouts for the parameters.

Its matrices are [in, out] with an axis for the heads, and a stack of blocks is one array with a leading axis.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from foldspeed.config import Config, MSAConfig, PairConfig, preset
from foldspeed.weights.multimer import as_monomer, as_multimer

_ROOT = "alphafold/alphafold_iteration/"


class _Entry(NamedTuple):
    theirs: str
    ours: str  # In a stack, with {} for the block.
    heads: tuple[int, int] | None = None  # Which of their axes is split in two, and the size of the first part.
    blocks: int | None = None


def _linears(**names: str) -> Iterator[_Entry]:
    for theirs, ours in names.items():
        yield from (_Entry(f"{theirs}//weights", f"{ours}.weight"), _Entry(f"{theirs}//bias", f"{ours}.bias"))


def _norms(**names: str) -> Iterator[_Entry]:
    for theirs, ours in names.items():
        yield from (_Entry(f"{theirs}//scale", f"{ours}.weight"), _Entry(f"{theirs}//offset", f"{ours}.bias"))


def _under(theirs: str, ours: str, *groups: Iterable[_Entry], blocks: int | None = None) -> Iterator[_Entry]:
    for group in groups:
        for entry in group:
            name = theirs + ("" if entry.theirs.startswith("//") else "/") + entry.theirs
            yield _Entry(
                name, f"{ours}.{entry.ours}".lstrip("."), entry.heads, entry.blocks if blocks is None else blocks
            )


def _attention(heads: int, gated: bool = True, shared_keys: bool = False) -> Iterator[_Entry]:
    yield _Entry("attention//query_w", "query.weight", (1, heads))
    yield _Entry("attention//key_w", "key.weight", None if shared_keys else (1, heads))
    yield _Entry("attention//value_w", "value.weight", None if shared_keys else (1, heads))
    yield from (
        _Entry("attention//output_w", "output.weight", (0, heads)),
        _Entry("attention//output_b", "output.bias"),
    )
    if gated:
        yield _Entry("attention//gating_w", "gate.weight", (1, heads))
        yield _Entry("attention//gating_b", "gate.bias", (0, heads))
        yield from _norms(query_norm="norm")


_PAIR_BIAS = [_Entry("//feat_2d_weights", "pair_bias.weight")]
_TRANSITION = [*_norms(input_layer_norm="norm"), *_linears(transition1="expand", transition2="contract")]
_OPERANDS = [*_norms(layer_norm_input="norm"), *_linears(left_projection="left", right_projection="right")]
_MULTIPLICATION = [
    *_OPERANDS,
    *_norms(center_layer_norm="product_norm"),
    *_linears(left_gate="left_gate", right_gate="right_gate", output_projection="output", gating_linear="gate"),
]


def _pair_block(config: PairConfig) -> Iterator[_Entry]:
    for way in ("outgoing", "incoming"):
        yield from _under(f"triangle_multiplication_{way}", way, _MULTIPLICATION)
    for node in ("starting", "ending"):
        yield from _under(f"triangle_attention_{node}_node", node, _attention(config.heads), _PAIR_BIAS)
    yield from _under("pair_transition", "transition", _TRANSITION)


def _block(msa: MSAConfig, pair: PairConfig) -> Iterator[_Entry]:
    rows = _attention(msa.heads), _PAIR_BIAS, _norms(feat_2d_norm="pair_norm")
    yield from _under("msa_row_attention_with_pair_bias", "row_attention", *rows)
    columns = "msa_column_global_attention" if msa.global_columns else "msa_column_attention"
    yield from _under(columns, "column_attention", _attention(msa.heads, shared_keys=msa.global_columns))
    yield from _under("msa_transition", "msa_transition", _TRANSITION)
    output = [_Entry("//output_w", "output.weight", (0, msa.outer_width)), _Entry("//output_b", "output.bias")]
    yield from _under("outer_product_mean", "outer_product", _OPERANDS, output)
    yield from (entry._replace(ours=f"pair.{entry.ours}") for entry in _pair_block(pair))


def _trunk(config: Config) -> Iterator[_Entry]:
    yield from _linears(
        preprocess_1d="inputs.target",
        preprocess_msa="inputs.msa",
        left_single="inputs.left",
        right_single="inputs.right",
        pair_activiations="inputs.offsets",  # The spelling is DeepMind's.
        prev_pos_linear="recycling.distances",
        extra_msa_activations="extra_msa.features",
        single_activations="single",
    )
    yield from _norms(prev_msa_first_row_norm="recycling.row_norm", prev_pair_norm="recycling.pair_norm")
    for theirs, ours, msa in (
        ("extra_msa_stack", "extra_msa.stack", config.extra_msa),
        ("evoformer_iteration", "evoformer", config.msa),
    ):
        yield from _under(theirs, ours + ".blocks.{}", _block(msa, config.pair), blocks=msa.blocks)
    if (templates := config.templates) is None:
        return
    yield from _linears(template_single_embedding="templates.torsions", template_projection="templates.rows")
    stack = _pair_block(templates.pair)
    each = [
        _norms(output_layer_norm="stack.norm"),
        _under("template_pair_stack/__layer_stack_no_state", "stack.blocks.{}", stack, blocks=templates.blocks),
    ]
    if config.multimer:
        features = {f"template_pair_embedding_{i}": f"features.{i}" for i in range(9)}
        each += [_linears(**features), _norms(query_embedding_norm="pair_norm")]
    else:
        each.append(_linears(embedding2d="features"))
    yield from _under("template_embedding/single_template_embedding", "templates", *each)
    output = _linears(output_linear="output") if config.multimer else _attention(templates.heads, gated=False)
    yield from _under("template_embedding", "templates", output)


def _structure() -> Iterator[_Entry]:
    points = _linears(
        q_scalar="query",
        kv_scalar="key_value",
        q_point_local="query_points",
        kv_point_local="key_value_points",
        attention_2d="pair_bias",
        output_projection="output",
    )
    torsions = _linears(
        input_projection="current",
        input_projection_1="initial",
        resblock1="blocks.0.1",
        resblock2="blocks.0.3",
        resblock1_1="blocks.1.1",
        resblock2_1="blocks.1.3",
        unnormalized_angles="angles",
    )
    yield from _norms(single_layer_norm="single_norm", pair_layer_norm="pair_norm")
    yield from _linears(initial_projection="initial")
    yield from _under(
        "fold_iteration",
        "",
        _under(
            "invariant_point_attention", "attention", points, [_Entry("//trainable_point_weights", "point_weights")]
        ),
        _norms(attention_layer_norm="attention_norm", transition_layer_norm="transition_norm"),
        _linears(transition="transition.0", transition_1="transition.2", transition_2="transition.4"),
        _linears(affine_update="backbone_update"),
        _under("rigid_sidechain", "torsions", torsions),
    )


def _entries(config: Config) -> Iterator[_Entry]:
    yield from _under("evoformer", "", _trunk(config))
    structure = (x for x in _structure() if not (config.multimer and x.theirs.endswith("_scalar//bias")))
    yield from _under("structure_module", "structure", structure)
    plddt = _norms(input_layer_norm="0"), _linears(act_0="1", act_1="3", logits="5")
    yield from _under("predicted_lddt_head", "heads.plddt", *plddt)
    yield from _under("distogram_head", "heads", _linears(half_logits="distogram"))
    yield from _under("masked_msa_head", "heads", _linears(logits="masked_msa"))
    yield from _under("experimentally_resolved_head", "heads", _linears(logits="resolved"))
    if config.heads.pae:
        yield from _under("predicted_aligned_error_head", "heads", _linears(logits="pae"))


def to_deepmind(state: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Our parameters, or their gradients, under DeepMind's names and in its layouts."""

    def convert(x: Tensor, entry: _Entry) -> Tensor:
        return x.t() if entry.heads is None else x.t().unflatten(entry.heads[0], (entry.heads[1], -1))

    arrays = {
        _ROOT + entry.theirs: convert(state[entry.ours], entry)
        if entry.blocks is None
        else torch.stack([convert(state[entry.ours.format(i)], entry) for i in range(entry.blocks)])
        for entry in _entries(config)
    }
    return as_multimer(arrays, config.structure) if config.multimer else arrays


def from_deepmind(arrays: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """The inverse of `to_deepmind`."""
    state, arrays = {}, as_monomer(arrays, config.structure) if config.multimer else arrays
    for entry in _entries(config):
        whole = arrays[_ROOT + entry.theirs]
        for i, x in enumerate([whole] if entry.blocks is None else whole):
            x = x if entry.heads is None else x.flatten(entry.heads[0], entry.heads[0] + 1)
            state[entry.ours.format(i)] = x.t().clone(memory_format=torch.contiguous_format)
    return state


def is_multimer(names: Iterable[str]) -> bool:
    return any("~_relative_encoding" in name for name in names)


def config_for(names: Iterable[str], file_name: str) -> Config:
    """The tensors say whether there are templates and a pTM head. Only the file's name tells model 1 from model 2."""
    names, named = list(names), re.search(r"model_([1-5])", file_name.lower())
    if is_multimer(names):
        return preset(f"model_{named[1] if named else 1}_multimer_v3")
    numbers = (1, 2) if any(re.search(r"/template_|^templates\.", name) for name in names) else (3, 4, 5)
    has_ptm = any(re.search(r"predicted_aligned_error|^heads\.pae", name) for name in names)
    return preset(f"model_{named[1] if named and int(named[1]) in numbers else numbers[0]}{'_ptm' * has_ptm}")
