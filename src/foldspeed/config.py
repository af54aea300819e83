"""Every size and rate of the model, its features, its loss and its training, and the presets that name them.

The defaults are those of AlphaFold's initial training (Jumper et al. 2021, Supplementary Table 4).
"""

import difflib
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from foldspeed.errors import SettingError

__all__ = [
    "PRESETS",
    "Config",
    "FeatureConfig",
    "HeadsConfig",
    "LossConfig",
    "MSAConfig",
    "PairConfig",
    "StructureConfig",
    "TemplateConfig",
    "TrainConfig",
    "preset",
]

LEAST_PLDDT = 50.0  # A predicted residue below it teaches nothing, unless `dataset.least_plddt` says otherwise.


@dataclass(frozen=True)
class PairConfig:
    """The five layers that update a pair representation."""

    width: int = 128
    heads: int = 4
    head_width: int = 32
    triangle_width: int = 128
    transition_factor: int = 4
    dropout: float = 0.25


@dataclass(frozen=True)
class MSAConfig:
    """A stack's depth, and the four layers of its blocks that read the MSA."""

    blocks: int = 48
    width: int = 256
    heads: int = 8
    head_width: int = 32
    outer_width: int = 32
    transition_factor: int = 4
    dropout: float = 0.15
    global_columns: bool = False  # The extra MSA's column attention, whose cost is linear in the rows.
    outer_product_first: bool = False  # The multimer's order.


@dataclass(frozen=True)
class TemplateConfig:
    """The stack that embeds each template, and how the pair reads the results."""

    blocks: int = 2
    pair: PairConfig = PairConfig(width=64, head_width=16, triangle_width=64, transition_factor=2)
    heads: int = 4
    head_width: int = 16


@dataclass(frozen=True)
class StructureConfig:
    """The structure module."""

    layers: int = 8
    width: int = 384
    heads: int = 12
    head_width: int = 16
    query_points: int = 4
    value_points: int = 8
    torsion_width: int = 128
    dropout: float = 0.1
    length_unit: float = 10.0  # Ångströms in the network's own unit of length.


@dataclass(frozen=True)
class HeadsConfig:
    """The heads that read the representations."""

    plddt_width: int = 128
    pae: bool = False


@dataclass(frozen=True)
class FeatureConfig:
    """How much of an example the model sees. Fewer residues, rows or templates are not padded."""

    crop: int = 256  # Training only.
    clusters: int = 128
    extra_rows: int = 1024
    templates: int = 4
    recycles: int = 3  # Prediction takes them all; training draws a number from 0 to this.
    tolerance: float = 0.0  # Å. Prediction stops recycling once Cα distances change by less.
    mask_rate: float = 0.15
    clamp_rate: float = 0.9  # The share of training steps whose backbone FAPE is clamped.
    block_deletion: bool = True  # Training only.
    training_recycles: int | None = None  # If given, it takes the place of `recycles` in training.
    spatial_crop_rate: float = 0.5  # The share of a complex's crops that lie around an interface.
    mutation_rate: float = 0.0  # In `train`, up to this share of the query is substituted. AlphaFold has none.

    @property
    def most_drawn(self) -> int:
        """The most recycles that a step of training has."""
        return self.recycles if self.training_recycles is None else self.training_recycles


@dataclass(frozen=True)
class LossConfig:
    """The weight of each term."""

    backbone_fape: float = 0.5
    sidechain_fape: float = 0.5
    chi: float = 0.5
    angle_norm: float = 0.01
    violation: float = 0.0
    distogram: float = 0.3
    masked_msa: float = 2.0
    plddt: float = 0.01
    pae: float = 0.0
    resolved: float = 0.0
    interface_fape: float = 0.5  # This and the next are the multimer's only.
    chain_centres: float = 0.05


@dataclass(frozen=True)
class TrainConfig:
    """The optimizer, its schedule and the average of the weights."""

    learning_rate: float = 1e-3
    warmup_steps: int = 1000
    decay_start: int = 50_000  # From this step the rate falls ...
    decay_steps: int = 1  # ... for this many steps ...
    decay_to: float = 0.95  # ... to this share of itself.
    adam_beta2: float = 0.999
    adam_eps: float = 1e-6
    clip_norm: float = 0.1
    average_decay: float = 0.999
    checkpoint_activations: bool = True
    schedule: Literal["linear", "cosine", "constant"] = "linear"  # The shape of that fall. The last has none.


@dataclass(frozen=True)
class Config:
    """All that defines a model and how it is trained. `templates` is None in a model that reads none."""

    name: str = "initial_training"
    multimer: bool = False
    pair: PairConfig = PairConfig()
    msa: MSAConfig = MSAConfig()
    extra_msa: MSAConfig = MSAConfig(blocks=4, width=64, head_width=8, global_columns=True)
    templates: TemplateConfig | None = TemplateConfig()
    structure: StructureConfig = StructureConfig()
    heads: HeadsConfig = HeadsConfig()
    features: FeatureConfig = FeatureConfig()
    loss: LossConfig = LossConfig()
    train: TrainConfig = TrainConfig()

    def for_weights_of(self, other: "Config") -> "Config":
        """This configuration, with templates and a pTM head exactly where the other has them."""
        config = self
        if self.heads.pae != other.heads.pae:
            config = replace(config, heads=other.heads, loss=replace(self.loss, pae=other.loss.pae))
        if (self.templates is None) != (other.templates is None):
            features = replace(self.features, templates=other.features.templates)
            config = replace(config, templates=other.templates, features=features)
        return config

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Config":
        """The inverse of `to_dict`. A setting that is left out takes its default, so older files stay readable."""
        return parse(cls, values, "config")


# By the end of a setting's name. They keep a damaged file from asking for a model that cannot be built.
_LIMITS = {
    **dict.fromkeys(("blocks", "layers", "heads", "factor", "points"), (1, 1000)),
    **dict.fromkeys(("width", "crop", "clusters"), (1, 10**5)),
    **dict.fromkeys(("dropout", "beta2"), (0, 0.999999)),
    **dict.fromkeys(
        ("mask_rate", "clamp_rate", "crop_rate", "mutation_rate", "average_decay", "fraction", "identity", "share"),
        (0, 1),
    ),
    **dict.fromkeys(("recycles", "templates", "rank"), (0, 1000)),
    **dict.fromkeys(("batch_size", "every", "examples"), (1, 10**9)),
    "seed": (0, 2**63 - 1),
}


def parse(kind: Any, value: Any, place: str) -> Any:
    """A frozen dataclass from plain values, each checked for its type and limits. `place` starts their names."""
    origin, options = get_origin(kind), get_args(kind)
    if origin is UnionType:  # With None, for which TOML has no word but false.
        return None if value is None or value is False else parse(options[0], value, place)
    if origin is Literal:
        if not isinstance(value, str) or value not in options:
            raise SettingError(f"{place} is {value!r}, but must be one of {', '.join(options)}.")
        return value
    if origin is tuple:
        return tuple(parse(options[0], x, place) for x in (value if isinstance(value, list | tuple) else [value]))
    if not is_dataclass(kind):
        kind = origin or kind
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise SettingError(f"{place} is {value!r}, but must be of type {kind.__name__}.")
        if kind in (int, float):
            least, most = next((limits for end, limits in _LIMITS.items() if place.endswith(end)), (0, 10**12))
            if not least <= value <= most:
                raise SettingError(f"{place} is {value!r}, but must be from {least} to {most}.")
        return value
    if not isinstance(value, dict):
        raise SettingError(f"{place} is {value!r}, but must be a table of settings.")
    known, start = {field.name: field.type for field in fields(kind)}, f"{place}." * bool(place)
    if unknown := sorted(value.keys() - known.keys()):
        like = "".join(f" Did you mean {start}{x}?" for x in difflib.get_close_matches(unknown[0], known, 1))
        raise SettingError(f"{start}{unknown[0]} is not a setting of this version of foldspeed.{like}")
    build: Any = kind
    return build(**{name: parse(known[name], item, start + name) for name, item in value.items()})


_FINETUNING = Config(
    name="finetuning",
    features=FeatureConfig(crop=384, clusters=512, extra_rows=5120),
    loss=LossConfig(violation=1.0, resolved=0.01),
    train=TrainConfig(learning_rate=5e-4, warmup_steps=0, decay_to=1.0),
)

# Small enough to memorise a protein in minutes. Clamped FAPE lets a model this small settle on a partly mirrored
# fold, so it is mostly unclamped; and the rate falls early, as the last ångström needs small steps.
_TINY_PAIR = PairConfig(width=16, heads=1, head_width=16, triangle_width=16, transition_factor=2, dropout=0.0)
_TINY_MSA = MSAConfig(blocks=1, width=64, heads=4, head_width=16, outer_width=8, transition_factor=2, dropout=0.0)
_TINY = Config(
    name="tiny",
    pair=replace(_TINY_PAIR, width=32),
    msa=_TINY_MSA,
    extra_msa=replace(_TINY_MSA, width=16, heads=2, head_width=8, global_columns=True),
    templates=TemplateConfig(blocks=1, pair=_TINY_PAIR, heads=2, head_width=8),
    structure=StructureConfig(layers=4, width=96, heads=4, value_points=4, torsion_width=32, dropout=0.0),
    heads=HeadsConfig(plddt_width=32, pae=True),
    features=FeatureConfig(crop=128, clusters=8, extra_rows=16, recycles=1, clamp_rate=0.1, block_deletion=False),
    loss=LossConfig(pae=0.1, resolved=0.01),
    train=TrainConfig(
        learning_rate=5e-3,
        warmup_steps=30,
        decay_start=300,
        decay_steps=700,
        decay_to=0.05,
        adam_beta2=0.95,
        average_decay=0.95,
        checkpoint_activations=False,
    ),
)


def _released(number: int, ptm: bool) -> Config:
    """One of DeepMind's five monomer models (Supplementary Table 5). Templates take 4 of the 512 MSA rows."""
    templates = 4 if number <= 2 else 0
    extra_rows = 1024 if number in (2, 5) else 5120
    return replace(
        _FINETUNING,
        name=f"model_{number}{'_ptm' if ptm else ''}",
        templates=TemplateConfig() if templates else None,
        heads=HeadsConfig(pae=ptm),
        features=FeatureConfig(crop=384, clusters=512 - templates, extra_rows=extra_rows, templates=templates),
        loss=replace(_FINETUNING.loss, pae=0.1 if ptm else 0.0),
    )


def _multimer(base: Config, name: str, **features: Any) -> Config:
    """AlphaFold-Multimer v3 (Evans et al. 2021) at the sizes of a monomer."""
    return replace(
        base,
        name=name,
        multimer=True,
        msa=replace(base.msa, outer_product_first=True),
        extra_msa=replace(base.extra_msa, outer_product_first=True),
        structure=replace(base.structure, length_unit=20.0),
        features=replace(base.features, block_deletion=False, **features),
        loss=replace(base.loss, violation=0.03 * base.loss.violation),
    )


_MONOMERS = [_released(number, ptm) for number in range(1, 6) for ptm in (False, True)]
_OF_V3 = {"recycles": 20, "training_recycles": 3, "tolerance": 0.5, "clamp_rate": 1.0}
_MULTIMERS = [
    _multimer(_released(1, True), f"model_{number}_multimer_v3", extra_rows=rows, **_OF_V3)
    for number, rows in enumerate((2048, 2048, 2048, 1152, 1152), 1)
]
# Copies of a protein start on top of each other, where FAPE pulls neither way. Only `chain_centres` parts them.
_TINY_MULTIMER = _multimer(replace(_TINY, loss=replace(_TINY.loss, chain_centres=1.0)), "tiny_multimer")
PRESETS = {x.name: x for x in (Config(), _FINETUNING, *_MONOMERS, *_MULTIMERS, _TINY, _TINY_MULTIMER)}


def preset(name: str) -> Config:
    """The configuration of that name."""
    if name not in PRESETS:
        raise SettingError(f"There is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
    return PRESETS[name]
