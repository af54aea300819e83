"""The names and conventions of other people's layers. Hosts that copied a layer share its rule.

Where several rules fit a layer, it takes the first that passes the check.
"""

from collections.abc import Mapping
from typing import Any

from foldspeed.inject import kinds
from foldspeed.inject.rules import Rule


def _heads(prefix: str) -> dict[str, str]:
    parts = {role: f"{prefix}{role[0]}" for role in ("query", "key", "value", "output")}
    return parts | {"gate": f"{prefix}g?"}


def _halves(values: str, gates: str) -> dict[str, str]:
    return {
        "left": f"{values} 0/2",
        "right": f"{values} 1/2",
        "left_gate": f"{gates} 0/2",
        "right_gate": f"{gates} 1/2",
    }


def _adds(call: Mapping[str, Any]) -> bool:
    # OpenFold 3 forgets both flags when it is asked for cuEquivariance's kernel.
    return bool(
        call.get("inplace_safe") and call.get("_add_with_inplace") and not call.get("use_cueq_triangle_kernels")
    )


def _triangle_attention(bias: str) -> Rule:
    return Rule(
        kinds.TRIANGLE_ATTENTION,
        {"norm": "layer_norm", "bias": bias} | _heads("mha.linear_"),
        {"pair": "x", "mask": "mask", "turns_bias": lambda call: call.get("transpose_bias", False)},
        {"starting": lambda layer: layer.starting},
    )


def _triangle_multiplication(operands: dict[str, str]) -> Rule:
    return Rule(
        kinds.TRIANGLE_MULTIPLICATION,
        {"norm": "layer_norm_in", "product_norm": "layer_norm_out", "output": "linear_z", "gate": "linear_g"}
        | operands,
        {"pair": "z", "mask": "mask", "adds": _adds},
        {"outgoing": lambda layer: layer._outgoing},
    )


def _of_diffusion(parts: dict[str, str], argument: str) -> Rule:
    obstacle = "it is the diffusion module's attention, whose bias is cached or local"
    return Rule(kinds.BIASED_ATTENTION, parts, {"known by": argument}, obstacle=obstacle)


_RELU = {"norm": "layer_norm", "expand": "linear_1", "contract": "linear_2"}
OPENFOLD = {
    "triangle attention": _triangle_attention("linear"),
    "triangle multiplication": _triangle_multiplication(
        {"left": "linear_a_p", "left_gate": "linear_a_g", "right": "linear_b_p", "right_gate": "linear_b_g"}
    ),
    "fused triangle multiplication": _triangle_multiplication(_halves("linear_ab_p", "linear_ab_g")),
    "MSA attention": Rule(
        kinds.MSA_ATTENTION,
        {"norm": "layer_norm_m", "pair_norm": "layer_norm_z?", "bias": "linear_z?"} | _heads("mha.linear_"),
        {"msa": "m", "pair": "z", "mask": "mask"},
        {"heads": lambda layer: layer.no_heads},
    ),
    "global attention": Rule(
        kinds.GLOBAL_ATTENTION,
        {"norm": "layer_norm_m"} | _heads("global_attention.linear_"),
        {"msa": "m", "mask": "mask"},
        {"heads": lambda layer: layer.no_heads},
    ),
    "outer product mean": Rule(
        kinds.OUTER_PRODUCT_MEAN,
        {"norm": "layer_norm", "left": "linear_1", "right": "linear_2", "output": "linear_out"},
        {"msa": "m", "mask": "mask"},
        {"eps": lambda layer: layer.eps},
    ),
    "MSA transition": Rule(kinds.TRANSITION, _RELU, {"x": "m", "mask": "mask"}),
    "pair transition": Rule(kinds.TRANSITION, _RELU, {"x": "z", "mask": "mask"}),
}

OPENFOLD_3 = {
    "triangle attention": _triangle_attention("linear_z"),
    "ReLU transition": Rule(
        kinds.TRANSITION,
        {"norm": "layer_norm", "expand": "transition_mlp.layers.0.0", "contract": "transition_mlp.linear_out"},
        {"x": "x", "mask": "mask"},
    ),
    "SwiGLU transition": Rule(
        kinds.TRANSITION,
        {"norm": "layer_norm", "swish": "swiglu.linear_a", "expand": "swiglu.linear_b", "contract": "linear_out"},
        {"x": "x", "mask": "mask"},
    ),
    "averaging": Rule(
        kinds.AVERAGING,
        {"norm": "layer_norm_m", "pair_norm": "layer_norm_z", "bias": "linear_z"}
        | {"value": "linear_v", "gate": "linear_g", "output": "linear_o"},
        {"msa": "m", "pair": "z", "mask": "mask"},
        {"inf": lambda layer: layer.inf},
    ),
    "attention": Rule(
        kinds.BIASED_ATTENTION,
        {"norm": "layer_norm_a", "pair_norm": "layer_norm_z", "bias": "linear_z"} | _heads("mha.linear_"),
        {"single": "a", "pair": "z", "mask": "mask"},
    ),
    "diffusion": _of_diffusion({"norm": "layer_norm_a"} | _heads("mha.linear_"), "s"),
    "local diffusion": _of_diffusion({"norm": "layer_norm_a_q"} | _heads("mha.linear_"), "s"),
}

ESMFOLD = {
    "transition": Rule(
        kinds.TRANSITION,
        {"norm": "mlp.0", "expand": "mlp.1", "contract": "mlp.3", "dropout": "mlp.4"},
        {"x": "x"},
        {"adds": True},
    ),
    "pair bias": Rule(kinds.PAIR_BIAS, {"pair_norm": "layernorm", "bias": "linear"}, {"pair": "pairwise_state"}),
    "attention": Rule(
        kinds.BIASED_ATTENTION,
        {"query": "proj", "output": "o_proj", "gate": "g_proj?"},
        {"single": "x", "bias": "bias"},
        obstacle="it returns its attention weights, which a fused op never holds",
    ),
}

_BUNDLE = {role: f"proj_bundle {i}/4" for i, role in enumerate(("left", "right", "left_gate", "right_gate"))}
ESMFOLD_2 = {
    "triangle multiplication": Rule(
        kinds.TRIANGLE_MULTIPLICATION,
        {"norm": "norm_start", "product_norm": "norm_mix", "output": "proj_emit", "gate": "proj_gate"} | _BUNDLE,
        {"pair": "pair_grid", "mask": "visibility"},
        {"outgoing": lambda layer: layer.flow == "outgoing"},
    ),
    "transition": Rule(
        kinds.TRANSITION,
        {
            "norm": "norm",
            "swish": "mlp.gate_up_proj 0/2",
            "expand": "mlp.gate_up_proj 1/2",
            "contract": "mlp.down_proj",
        },
        {"x": "hidden_states"},
        {"adds": True},
    ),
    "outer product mean": Rule(
        kinds.OUTER_PRODUCT_MEAN,
        {"norm": "norm", "left": "input_proj 0/2", "right": "input_proj 1/2", "output": "output_proj"},
        {"msa": "msa_states", "mask": "msa_attention_mask"},
        {"is_turned": True},
    ),
    "averaging": Rule(
        kinds.AVERAGING,
        {"norm": "norm_single", "pair_norm": "bias_norm", "bias": "bias_proj"}
        | {"value": "v_proj", "gate": "gate_proj", "output": "o_proj"},
        {"msa": "msa_states", "pair": "pair_states", "mask": "pair_attention_mask"},
        {"is_turned": True},
    ),
    "diffusion": _of_diffusion({"query": "q_proj", "gate": "gate_proj", "output": "o_proj"}, "attention_bias"),
}

_BIASED = {"pair_norm": "proj_z.0", "bias": "proj_z.1"} | _heads("proj_")
_CALL = {"single": "s", "pair": "z", "mask": "mask", "copies": "multiplicity"}
BOLTZ = {
    # Only their code tells the two apart.
    **{
        f"{name} triangle multiplication": Rule(
            kinds.TRIANGLE_MULTIPLICATION,
            {"norm": "norm_in", "product_norm": "norm_out", "output": "p_out", "gate": "g_out"}
            | _halves("p_in", "g_in"),
            {"pair": "x", "mask": "mask"},
            {"outgoing": name == "outgoing"},
        )
        for name in ("outgoing", "incoming")
    },
    "transition": Rule(
        kinds.TRANSITION, {"norm": "norm", "swish": "fc1", "expand": "fc2", "contract": "fc3"}, {"x": "x"}
    ),
    "outer product mean": Rule(
        kinds.OUTER_PRODUCT_MEAN,
        {"norm": "norm", "left": "proj_a", "right": "proj_b", "output": "proj_o"},
        {"msa": "m", "mask": "mask"},
        {"divides_first": True},
    ),
    "averaging": Rule(
        kinds.AVERAGING,
        {"norm": "norm_m", "pair_norm": "norm_z", "bias": "proj_z"}
        | {"value": "proj_m", "gate": "proj_g", "output": "proj_o"},
        {"msa": "m", "pair": "z", "mask": "mask"},
        {"inf": lambda layer: layer.inf},
    ),
    "attention": Rule(kinds.BIASED_ATTENTION, _BIASED, _CALL | {"keys": "k_in"}),
    "version 1's attention": Rule(kinds.BIASED_ATTENTION, _BIASED | {"norm": "norm_s"}, _CALL),
    "diffusion": _of_diffusion(_heads("proj_"), "multiplicity"),
}

PROTENIX = {
    "transition": Rule(
        kinds.TRANSITION,
        {"norm": "layernorm1", "swish": "linear_no_bias_a", "expand": "linear_no_bias_b", "contract": "linear_no_bias"},
        {"x": "x"},
    ),
    "averaging": Rule(
        kinds.AVERAGING,
        {"norm": "layernorm_m", "pair_norm": "layernorm_z", "bias": "linear_no_bias_z"}
        | {"value": "linear_no_bias_mv", "gate": "linear_no_bias_mg", "output": "linear_no_bias_out"},
        {"msa": "m", "pair": "z"},
    ),
    "attention": Rule(
        kinds.BIASED_ATTENTION,
        {"norm": "layernorm_a", "pair_norm": "layernorm_z", "bias": "linear_nobias_z"} | _heads("attention.linear_"),
        {"single": "a", "pair": "z"},
        unless=("n_queries", "enable_efficient_fusion"),
    ),
}

_HOSTS = {"OpenFold": OPENFOLD, "OpenFold 3": OPENFOLD_3, "ESMFold": ESMFOLD, "ESMFold2": ESMFOLD_2}
_HOSTS |= {"Boltz": BOLTZ, "Protenix": PROTENIX}
# A pickled model holds these names, so they must stay.
RULES = {f"{host}: {name}": rule for host, rules in _HOSTS.items() for name, rule in rules.items()}
