"""DeepMind's multimer v3 holds some of the monomer's parameters under other names and in other layouts."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from foldspeed.config import StructureConfig

_RENAMED = (
    ("/pair_activiations/", "/~_relative_encoding/position_activations/"),
    ("/affine_update/", "/quat_rigid/rigid/"),
    ("/template_pair_stack/__layer_stack_no_state/", "/template_embedding_iteration/"),
)
_TRIANGLE = (("/layer_norm_input/", "/left_norm_input/"), ("/center_layer_norm/", "/center_norm/"))
_POINTS = "alphafold/alphafold_iteration/structure_module/fold_iteration/invariant_point_attention/"


def _renamed(name: str, back: bool) -> str:
    for pair in (*_RENAMED, *(_TRIANGLE if "triangle_multiplication" in name else ())):
        name = name.replace(*(pair[::-1] if back else pair))
    return name


def _is_of_one_feature(name: str) -> bool:
    return bool(re.search("template_pair_embedding_[14-7]//weights", name))


def as_multimer(arrays: Mapping[str, Tensor], c: StructureConfig) -> dict[str, Tensor]:
    out = {_renamed(name, False): x[0] if _is_of_one_feature(name) else x for name, x in arrays.items()}
    for name in [name for name in out if re.search(r"triangle_multiplication_\w+/left_(projection|gate)//", name)]:
        sides = out.pop(name), out.pop(name.replace("/left_", "/right_"))
        out[name.replace("/left_", "/")] = torch.cat(sides, -1)
    for ours, theirs, widths in _splits(c):
        parts = out.pop(f"{_POINTS}{ours}_scalar//weights").unflatten(-1, (c.heads, -1)).chunk(len(theirs), -1)
        out |= {f"{_POINTS}{x}_scalar_projection//weights": part for x, part in zip(theirs, parts, strict=True)}
        for kind in ("weights", "bias"):  # From [3, heads, points] to [heads, 3, points].
            whole = out.pop(f"{_POINTS}{ours}_point_local//{kind}").unflatten(-1, (3, c.heads, -1)).transpose(-3, -2)
            for x, part in zip(theirs, whole.split(widths, -1), strict=True):
                out[f"{_POINTS}{x}_point_projection/point_projection//{kind}"] = part.flatten(-2)
    return out


def as_monomer(arrays: Mapping[str, Tensor], c: StructureConfig) -> dict[str, Tensor]:
    """The inverse of `as_multimer`."""
    out = {_renamed(name, True): x[None] if _is_of_one_feature(name) else x for name, x in arrays.items()}
    for name in list(out):
        if fused := re.fullmatch(r"(.*triangle_multiplication_\w+/)((?:projection|gate)//.*)", name):
            out[f"{fused[1]}left_{fused[2]}"], out[f"{fused[1]}right_{fused[2]}"] = out.pop(name).chunk(2, -1)
    for ours, theirs, _ in _splits(c):
        parts = [out.pop(f"{_POINTS}{x}_scalar_projection//weights") for x in theirs]
        out[f"{_POINTS}{ours}_scalar//weights"] = torch.cat(parts, -1).flatten(-2)
        for kind in ("weights", "bias"):
            parts = [out.pop(f"{_POINTS}{x}_point_projection/point_projection//{kind}") for x in theirs]
            whole = torch.cat([part.unflatten(-1, (3, -1)) for part in parts], -1)
            out[f"{_POINTS}{ours}_point_local//{kind}"] = whole.transpose(-3, -2).flatten(-3)
    return out


def _splits(c: StructureConfig) -> list[tuple[str, str, list[int]]]:
    return [("q", "q", [c.query_points]), ("kv", "kv", [c.query_points, c.value_points])]
