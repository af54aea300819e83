"""OpenFold's names for the monomer's parameters. Its layouts are ours."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from foldspeed.errors import InputError

ATTENTION = {f"mha.linear_{x[0]}": x for x in ("query", "key", "value", "gate", "output")}
_TRIANGLE = ATTENTION | {"layer_norm": "norm", "linear": "pair_bias"}
_TRANSITION = {"layer_norm": "norm", "linear_1": "expand", "linear_2": "contract"}


def _under(theirs: str, ours: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"{theirs}.{a}".strip("."): f"{ours}.{b}".strip(".") for a, b in names.items()}


def multiplication(a: str, b: str) -> dict[str, str]:
    operands = {"linear_a_p": a, "linear_a_g": f"{a}_gate", "linear_b_p": b, "linear_b_g": f"{b}_gate"}
    return operands | {
        "layer_norm_in": "norm",
        "layer_norm_out": "product_norm",
        "linear_z": "output",
        "linear_g": "gate",
    }


_PAIR = {
    **_under("tri_mul_out", "outgoing", multiplication("left", "right")),
    **_under("tri_mul_in", "incoming", multiplication("right", "left")),
    **_under("tri_att_start", "starting", _TRIANGLE),
    **_under("tri_att_end", "ending", _TRIANGLE),
    **_under("pair_transition", "transition", _TRANSITION),
}
_ROWS = ATTENTION | {"layer_norm_m": "norm", "layer_norm_z": "pair_norm", "linear_z": "pair_bias"}
_GLOBAL = {name.replace("mha", "global_attention"): x for name, x in ATTENTION.items()} | {"layer_norm_m": "norm"}
_OUTER = {"layer_norm": "norm", "linear_1": "left", "linear_2": "right", "linear_out": "output"}
_BLOCK = {
    **_under("msa_att_row", "row_attention", _ROWS),
    **_under("msa_transition", "msa_transition", _TRANSITION),
    **_under("outer_product_mean", "outer_product", _OUTER),
    **_under("pair_stack", "pair", _PAIR),
}
_COLUMNS = _under("msa_att_col._msa_att", "column_attention", ATTENTION | {"layer_norm_m": "norm"})
_INPUTS = {"linear_tf_m": "target", "linear_msa_m": "msa", "linear_tf_z_i": "left", "linear_tf_z_j": "right"}
_TEMPLATES = {
    "template_single_embedder.linear_1": "torsions",
    "template_single_embedder.linear_2": "rows",
    "template_pair_embedder.linear": "features",
    "template_pair_stack.layer_norm": "stack.norm",
    **_under("template_pair_stack.blocks.#", "stack.blocks.#", _PAIR),
    **_under("template_pointwise_att", "", ATTENTION),
}
_POINTS = {"linear_q": "query", "linear_kv": "key_value", "linear_b": "pair_bias", "linear_out": "output"}
_POINTS |= {"linear_q_points.linear": "query_points", "linear_kv_points.linear": "key_value_points"}
_TORSIONS = {"linear_in": "current", "linear_initial": "initial", "linear_out": "angles"}
_TORSIONS |= {"layers.#.linear_1": "blocks.#.1", "layers.#.linear_2": "blocks.#.3"}
_STRUCTURE = {
    **{"layer_norm_s": "single_norm", "layer_norm_z": "pair_norm", "linear_in": "initial"},
    **{"layer_norm_ipa": "attention_norm", "transition.layer_norm": "transition_norm"},
    **{f"transition.layers.#.linear_{i + 1}": f"transition.{2 * i}" for i in range(3)},
    "bb_update.linear": "backbone_update",
    **_under("ipa", "attention", _POINTS),
    **_under("angle_resnet", "torsions", _TORSIONS),
}
_HEADS = {
    **_under("plddt", "plddt", {"layer_norm": "0", "linear_1": "1", "linear_2": "3", "linear_3": "5"}),
    **{"distogram.linear": "distogram", "masked_msa.linear": "masked_msa", "tm.linear": "pae"},
    "experimentally_resolved.linear": "resolved",
}
_LAYERS = {  # A # stands for a number.
    **_under("input_embedder", "inputs", _INPUTS | {"linear_relpos": "offsets"}),
    **_under("recycling_embedder", "recycling", {"linear": "distances", "layer_norm_m": "row_norm"}),
    "recycling_embedder.layer_norm_z": "recycling.pair_norm",
    **_under("template_embedder", "templates", _TEMPLATES),
    "extra_msa_embedder.linear": "extra_msa.features",
    **_under("extra_msa_stack.blocks.#", "extra_msa.stack.blocks.#", _BLOCK),
    **_under("extra_msa_stack.blocks.#.msa_att_col", "extra_msa.stack.blocks.#.column_attention", _GLOBAL),
    **_under("evoformer.blocks.#", "evoformer.blocks.#", _BLOCK | _COLUMNS),
    "evoformer.linear": "single",
    **_under("structure_module", "structure", _STRUCTURE),
    **_under("aux_heads", "heads", _HEADS),
}
_POINT_WEIGHTS = "structure_module.ipa.head_weights", "structure.attention.point_weights"
_BLOCK_NUMBER = re.compile(r"(?<=blocks\.)\d+")
_SINCE_VERSION_1 = (
    (r"\.core\.(?=tri_|pair_transition)", ".pair_stack."),
    (r"\.core\.", "."),
    (r"^template_angle_embedder", "template_single_embedder"),
    (r"^(?=template_(?!embedder))", "template_embedder."),
    (r"(ipa\.linear_(?:q|kv)_points)(?=\.(?:weight|bias))", r"\1.linear"),
)


def weights_in(path: Path, content: Any) -> dict[str, Tensor]:
    """Of a flat file, a Lightning checkpoint or DeepSpeed's. The average is taken where there is one."""
    for keys in (("ema", "params"), ("state_dict",), ("module",), ()):
        found = content
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        names = [name for name in found if isinstance(name, str)] if isinstance(found, dict) else []
        if first := next((name for name in names if name.endswith("input_embedder.linear_tf_m.weight")), None):
            prefix = first.removesuffix("input_embedder.linear_tf_m.weight")
            own = [name for name in names if name.startswith(prefix) and isinstance(found[name], Tensor)]
            return {name.removeprefix(prefix): found[name] for name in own}
    raise InputError(path, "This PyTorch checkpoint holds no weights of OpenFold's AlphaFold. Give one that does.")


def from_openfold(path: Path, theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A name that is not known is kept, so that the check of the tensors reports it."""
    if any("ipa.linear_k_points" in name for name in theirs):
        raise InputError(path, "These are OpenFold's multimer weights. Give DeepMind's params_model_*_multimer_v3.npz.")
    state = {}
    for name, x in theirs.items():
        for old, new in _SINCE_VERSION_1:
            name = re.sub(old, new, name)
        names = [name.replace("linear_ab_", f"linear_{side}_") for side in "ab"] if "linear_ab_" in name else [name]
        for each, part in zip(names, x.chunk(2) if len(names) > 1 and x.ndim else [x], strict=False):
            state[_ours(each)] = part.detach().clone()
    return state


def to_openfold(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that OpenFold has had since version 2."""
    theirs, found = {ours: name for name, ours in _LAYERS.items()}, {}
    for name, x in state.items():
        layer, _, kind = name.rpartition(".")
        if name == _POINT_WEIGHTS[1]:
            found[_POINT_WEIGHTS[0]] = x
        else:
            number = _BLOCK_NUMBER.search(layer)
            found[f"{theirs[_BLOCK_NUMBER.sub('#', layer)].replace('#', number[0] if number else '0')}.{kind}"] = x
    return found


def _ours(name: str) -> str:
    if name == _POINT_WEIGHTS[0]:
        return _POINT_WEIGHTS[1]
    layer, _, kind = name.rpartition(".")
    number = re.search(r"(?<=\.)\d+(?=\.)", layer)
    ours = _LAYERS.get(layer.replace(f".{number[0]}.", ".#.", 1) if number else layer)
    return name if ours is None else f"{ours.replace('#', number[0] if number else '')}.{kind}"
