"""Other people's own blocks, each made and called as its host does. The tests and `hosts.py` share them."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import nn

os.environ.setdefault("LAYERNORM_TYPE", "torch")  # Protenix's would be compiled for CUDA.


def _softmax_backward(weights, cotangent, values, *_):
    gradient = cotangent @ values.mT
    weights.mul_(gradient - (weights * gradient).sum(-1, keepdim=True))


# In place of OpenFold's CUDA extension, which is a softmax in place and its gradient.
_extension = sys.modules.setdefault("attn_core_inplace_cuda", ModuleType("attn_core_inplace_cuda"))
_extension.forward_, _extension.backward_ = lambda x, *_: x.copy_(x.softmax(-1)), _softmax_backward


class Block(NamedTuple):
    """`call(module, data, chunk, inplace)` gives tensors by the names of those in `data` that it updates."""

    package: str
    make: Callable[[], nn.Module]
    call: Callable[..., dict]
    widths: dict

    def is_installed(self):
        return importlib.util.find_spec(self.package) is not None


def blocks(shrink=1):
    """At the hosts' own widths, or a fraction of those."""
    pair, msa, head, narrow, single = (x // shrink for x in (128, 256, 32, 64, 384))

    def new(path, *args, **kwargs):
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)(*args, **kwargs)

    of_pair = {"c_z": pair, "c_hidden_mul": pair, "c_hidden_pair_att": head, "no_heads_pair": 4}
    rest = of_pair | {"transition_n": 4, "pair_dropout": 0.25, "fuse_projection_weights": False, "inf": 1e9}
    of_msa = rest | {"c_m": msa, "c_hidden_msa_att": head, "c_hidden_opm": head, "no_heads_msa": 8}
    of_msa |= {"msa_dropout": 0.15, "opm_first": False, "eps": 1e-8}
    of_extra = of_msa | {"c_m": narrow, "c_hidden_msa_att": 8, "fuse_projection_weights": True, "opm_first": True}

    def evoformer(module, x, chunk, inplace):
        out = module(x["msa"], x["pair"], x["msa_mask"], x["pair_mask"], chunk_size=chunk, inplace_safe=inplace)
        return dict(zip(("msa", "pair"), out, strict=True))

    def both(out):
        return dict(zip(("single", "pair"), out, strict=True))

    def esmfold():
        sizes = {"sequence_state_dim": 1024 // shrink, "pairwise_state_dim": pair, "dropout": 0.1}
        sizes |= {"sequence_head_width": head, "pairwise_head_width": head}
        config = new("transformers.models.esm.configuration_esm.TrunkConfig", **sizes)
        return new("transformers.models.esm.modeling_esmfold.EsmFoldTriangularSelfAttentionBlock", config)

    def esmfold2(name):
        encoder = {"hidden_size": pair, "outer_hidden_size": head, "head_dim": head, "intermediate_size": 4 * pair}
        sizes = {"pairwise_hidden_size": msa, "pair_transition_intermediate_size": 4 * msa, "msa_encoder": encoder}
        config = new("transformers.EsmFold2Config", **sizes)
        return new(f"transformers.models.esmfold2.modeling_esmfold2.EsmFold2{name}", config)

    def chunked(module, chunk):
        for part in module.modules():
            if hasattr(part, "chunk_size"):
                part.chunk_size = chunk
        return module

    def esmfold2_msa(module, x, chunk, _):
        turned = x["msa"].transpose(1, 2).contiguous()
        out = chunked(module, chunk)(turned, x["pair"], x["msa_mask"].mT.bool(), x["pair_mask"].bool())
        return {"msa": out[0].transpose(1, 2), "pair": out[1]}

    def boltz_msa(module, x, chunk, _):
        out = module(x["pair"], x["msa"], x["pair_mask"], x["msa_mask"], bool(chunk), chunk, chunk, chunk, chunk)
        return {"pair": out[0], "msa": out[1]}

    def protenix_msa(module, x, chunk, inplace):
        samples = zip(x["msa"], x["pair"], x["pair_mask"], strict=True)  # It takes no batch.
        out = [module(m.clone(), z.clone(), mask, inplace_safe=inplace, chunk_size=chunk) for m, z, mask in samples]
        return {name: torch.stack(each) for name, each in zip(("msa", "pair"), zip(*out, strict=True), strict=True)}

    of3, with_msa, with_extra = "openfold3.core.model.latent", {"msa": msa, "pair": pair}, {"msa": narrow, "pair": pair}
    with_single, swiglu = {"single": single, "pair": pair}, {"transition_type": "swiglu"}
    return {
        "OpenFold": Block(
            "openfold",
            lambda: new("openfold.model.evoformer.EvoformerBlock", **of_msa, no_column_attention=False),
            evoformer,
            with_msa,
        ),
        "OpenFold, extra MSA": Block(
            "openfold",
            lambda: new("openfold.model.evoformer.ExtraMSABlock", **of_extra, ckpt=False),
            evoformer,
            with_extra,
        ),
        "OpenFold 3": Block(
            "openfold3",
            lambda: new(
                f"{of3}.pairformer.PairFormerBlock",
                single,
                c_hidden_pair_bias=24,
                no_heads_pair_bias=16 // shrink,
                **rest,
                **swiglu,
            ),
            lambda m, x, chunk, inplace: both(
                m(x["single"], x["pair"], x["single_mask"], x["pair_mask"], chunk_size=chunk, inplace_safe=inplace)
            ),
            with_single,
        ),
        "OpenFold 3, MSA": Block(
            "openfold3", lambda: new(f"{of3}.msa_module.MSAModuleBlock", **of_extra, **swiglu), evoformer, with_extra
        ),
        "OpenFold 3, Evoformer": Block(
            "openfold3",
            lambda: new(f"{of3}.evoformer.EvoformerBlock", **of_msa, no_column_attention=False, transition_type="relu"),
            evoformer,
            with_msa,
        ),
        "ESMFold": Block(
            "transformers",
            esmfold,
            lambda m, x, chunk, _: both(m(x["single"], x["pair"], x["single_mask"], chunk_size=chunk)),
            {"single": 1024 // shrink, "pair": pair},
        ),
        "ESMFold2": Block(
            "transformers",
            lambda: esmfold2("PairUpdateLayer"),
            lambda m, x, chunk, _: {"pair": chunked(m, chunk)(x["pair"], x["pair_mask"].bool())},
            {"pair": msa},
        ),
        "ESMFold2, MSA": Block(
            "transformers", lambda: esmfold2("MSAEncoderLayer"), esmfold2_msa, {"msa": pair, "pair": msa}
        ),
        "Boltz": Block(
            "boltz",
            lambda: new(
                "boltz.model.layers.pairformer.PairformerLayer", single, pair, 16 // shrink, 0.25, head, v2=True
            ),
            lambda m, x, chunk, _: both(m(x["single"], x["pair"], x["single_mask"], x["pair_mask"], chunk)),
            with_single,
        ),
        "Boltz, MSA": Block(
            "boltz",
            lambda: new("boltz.model.modules.trunkv2.MSALayer", narrow, pair, 0.15, 0.25, head),
            boltz_msa,
            with_extra,
        ),
        "Protenix": Block(
            "protenix",
            lambda: new("protenix.model.modules.pairformer.PairformerBlock", 16 // shrink, c_s=single, **of_pair),
            lambda m, x, chunk, inplace: both(
                m(x["single"], x["pair"], x["pair_mask"], inplace_safe=inplace, chunk_size=chunk)
            ),
            with_single,
        ),
        "Protenix, MSA": Block(
            "protenix",
            lambda: new(
                "protenix.model.modules.pairformer.MSABlock", narrow, pair, head, msa_chunk_size=3, msa_max_size=8
            ),
            protenix_msa,
            with_extra,
        ),
    }


def inputs(block, batch, sequences, residues, seed=0):
    """With masks that are all ones."""
    generator = torch.Generator().manual_seed(seed)
    tokens = {"single": (residues,), "msa": (sequences, residues), "pair": (residues, residues)}
    data = {name: torch.randn(batch, *tokens[name], width, generator=generator) for name, width in block.widths.items()}
    return data | {f"{name}_mask": torch.ones(batch, *shape) for name, shape in tokens.items()}
