"""The whole network, with its recycling (Algorithms 2 and 31)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from foldspeed.config import Config, preset
from foldspeed.errors import InputError
from foldspeed.features import PER_PASS, Batch
from foldspeed.files import AnyPath
from foldspeed.model.complex_templates import ComplexTemplateEmbedder
from foldspeed.model.embedders import ExtraMSA, InputEmbedder, Recycled, RecyclingEmbedder, Unused
from foldspeed.model.heads import Heads
from foldspeed.model.structure import StructureModule
from foldspeed.model.templates import TemplateEmbedder
from foldspeed.nn import EvoformerStack, Layer, Linear, merged_state
from foldspeed.nn.dropout import seeds
from foldspeed.protein.atoms import pseudo_beta
from foldspeed.protein.precision import full_precision
from foldspeed.weights import read_weights, save_weights


class AlphaFold(Layer):
    """AlphaFold 2 or its multimer. It takes one example, and makes as many passes as that has MSA samples.

    Only the last pass takes gradients. In training, `batch["dropout_seed"]` fixes the dropout; without it, dropout
    follows torch's generator. The result holds, for n residues and L layers of the structure module:

        atom_positions [n, 37, 3], atom14_positions [n, 14, 3]   in Å, and 0 for absent atoms
        plddt [n]                                                from 0 to 100
        pae [n, n], ptm []                                       with a pTM head, in eval mode
        iptm [], error_counts [n, chains, 64]                    likewise, if the batch has `asym_id`
        single, structure_single [n, c], pair [n, n, c]          the representations
        backbone_frames [L, n, 12], group_frames [n, 8, 12]      as `Frames.flat` gives them
        angles, raw_angles [L, n, 7, 2]                          sine and cosine, and before they are normalised
        plddt_logits, distogram_logits, pae_logits, masked_msa_logits, resolved_logits

    `logits=False` leaves out the logits and the pair, which are most of the memory that a long chain's result takes.
    With gradients off, each part works in place on what the one before gave, so a hook must copy what it keeps.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.inputs, self.recycling = InputEmbedder(config), RecyclingEmbedder(config)
        embedder = ComplexTemplateEmbedder if config.multimer else TemplateEmbedder
        self.templates = None if config.templates is None else embedder(config, config.templates)
        self.extra_msa = ExtraMSA(config)
        self.evoformer = EvoformerStack(None, config.msa, config.pair, config.train.checkpoint_activations)
        self.single = Linear(config.msa.width, config.structure.width)
        self.structure = StructureModule(config.structure, config.pair.width, config.multimer)
        self.heads = Heads(config)

    @classmethod
    def from_preset(cls, name: str) -> Self:
        """A model with AlphaFold's random initial weights, in training mode."""
        return cls(preset(name))

    @classmethod
    def from_file(cls, path: AnyPath, config: Config | None = None) -> Self:
        """A model from DeepMind's .npz, OpenFold's .pt or .ckpt, or our .safetensors, in eval mode.

        The file decides the configuration. Another `config` of the same sizes sets the features, the loss and the
        recipe, but the file still decides whether there are templates and a pTM head.
        """
        own, state = read_weights(path, lambda found: cls.outline(found).state_dict())
        (model := cls.outline(own)).load_state_dict(state, assign=True)
        return (model.with_config(config, path) if config else model).eval()

    def with_config(self, config: Config, path: AnyPath) -> Self:
        """Another model on these same weights, which came from `path`. See `from_file`."""
        model, state = self.outline(config.for_weights_of(self.config)), self.state_dict()
        if {name: x.shape for name, x in state.items()} != {name: x.shape for name, x in model.state_dict().items()}:
            cure = "Leave out the preset, and any setting of a size."
            raise InputError(path, f"These are weights of {self.config.name}, and do not fit {config.name}. {cure}")
        model.load_state_dict(state, assign=True)
        return model

    @classmethod
    def outline(cls, config: Config) -> Self:
        """A model whose parameters have shapes but no memory."""
        with torch.device("meta"):
            return cls(config)

    @property
    def device(self) -> torch.device:
        """Where the weights are, and a batch must be."""
        return self.single.bias.device

    def save(self, path: AnyPath) -> None:
        """Write the weights and the configuration as .safetensors, for `from_file`. Adapters are merged in."""
        save_weights(path, self.config, merged_state(self))

    def forward(self, batch: Batch, logits: bool = True) -> dict[str, Tensor]:
        batch = self._checked(batch)
        passes = [
            batch | {key: batch[key][i] for key in PER_PASS if key in batch} for i in range(len(batch["msa_feat"]))
        ]
        *early_seeds, last_seed = seeds(batch.get("dropout_seed"), len(passes), self.training, batch["aatype"].device)

        recycled: list[Recycled] = []
        with torch.no_grad():
            for features, seed in zip(passes, early_seeds, strict=False):
                self._pass(features, recycled, seed, logits=False)
        # Autocast has cached weights that were cast without a gradient.
        torch.clear_autocast_cache()
        out = self._pass(passes[-1], recycled, last_seed, logits)
        return out | self._scores(batch, out, recycled[0].pair)

    @torch.no_grad()
    def recycle(self, passes: Iterable[Sequence[Batch]], guess: Tensor | None = None) -> Iterator[dict[str, Tensor]]:
        """The result of each pass in turn, with the pair but no logits, so that a caller can stop when it likes.

        A pass is given as batches of one pass each, whose representations are averaged. `guess`, atoms [n, 37, 3], is
        recycled into the first. A result loses its pair when the next is asked for.
        """
        recycled: list[Recycled] = []
        for given in passes:
            samples = [self._checked(x | {key: x[key][0] for key in PER_PASS if key in x}) for x in given]
            batch, n = samples[0], len(samples[0]["aatype"])
            if guess is not None and not recycled:
                zeros = (
                    guess.new_zeros(n, self.config.msa.width),
                    guess.new_zeros(()).expand(n, n, self.config.pair.width),
                )
                recycled.append(Recycled(zeros[0], self.shards.split(zeros[1], 0), pseudo_beta(batch["aatype"], guess)))
            own_seeds = [seeds(x.get("dropout_seed"), 4, self.training, self.device) for x in samples]
            last, recycled = recycled, []
            first_row, pair = self._represent(batch, last if len(samples) == 1 else [*last], own_seeds[0])[1:]
            for count, (sample, own) in enumerate(zip(samples[1:], own_seeds[1:], strict=True), 2):
                for mean, x in zip((first_row, pair), self._represent(sample, [*last], own)[1:], strict=True):
                    mean.lerp_(x, 1 / count)
            out = self._fold(batch, first_row, pair, recycled, own_seeds[0][3])
            out |= self._scores(batch, out, pair) | {"pair": pair}
            del pair
            yield out
            out.pop("pair", None)

    def _checked(self, batch: Batch) -> Batch:
        if self.templates is None and len(batch.get("template_aatype", ())):
            raise ValueError(f"The batch has templates, but {self.config.name} reads none. Leave them out.")
        if self.config.multimer and "entity_id" not in batch:
            raise ValueError(f"{self.config.name} needs the features of a complex. Make them with `complex_features`.")
        dtype = torch.promote_types(self.single.bias.dtype, torch.float32)
        return {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}

    def _scores(self, batch: Batch, out: dict[str, Tensor], pair: Tensor) -> dict[str, Tensor]:
        with full_precision(batch["seq_mask"]):
            return self.heads.scores(pair, out["structure_single"], batch["seq_mask"], batch.get("asym_id"))

    def _pass(self, batch: Batch, recycled: list[Recycled], seed: Tensor | None, logits: bool) -> dict[str, Tensor]:
        mask = batch["seq_mask"]
        own_seeds = seeds(seed, 4, self.training, mask.device)
        columns, first_row, pair = self._represent(batch, recycled, own_seeds)
        out = self._fold(batch, first_row, pair, recycled, own_seeds[3])
        if logits:
            with full_precision(pair):
                out["pair"] = pair.to(mask.dtype)
                out |= self.heads(columns.to(mask.dtype), out["pair"], out["single"], out["structure_single"])
        return out

    def _represent(
        self, batch: Batch, recycled: list[Recycled], own_seeds: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """-> the MSA's columns, its first row and the pair. It empties `recycled`, to free its pair once read."""
        mask, msa_mask = batch["seq_mask"], batch["msa_mask"]
        pair_mask, clusters = mask[:, None] * mask, len(msa_mask)
        template_seed, extra_seed, evoformer_seed, _ = own_seeds

        msa, pair = self.recycling(*self.inputs(batch), recycled.pop() if recycled else None)
        if self.templates is not None and len(batch.get("template_aatype", ())):
            pair, rows, rows_mask = self.templates(batch, pair, pair_mask, template_seed)
            msa, msa_mask = torch.cat([msa, rows]), torch.cat([msa_mask, rows_mask])
        elif self.templates is not None and torch.is_grad_enabled():
            msa = Unused.apply(msa, *self.templates.parameters())
        pair = self.extra_msa(batch, pair, pair_mask, extra_seed)
        msa = self.shards.transpose(msa.transpose(0, 1), len(mask))
        msa, pair = self.evoformer(msa, pair, msa_mask, pair_mask, evoformer_seed, inplace=True)
        columns = self.shards.transpose(msa, len(msa_mask))[:, :clusters]
        return columns, self.shards.gather(columns[:, 0], 0, len(mask)).clone(), pair

    def _fold(
        self, batch: Batch, first_row: Tensor, pair: Tensor, recycled: list[Recycled], seed: Tensor | None
    ) -> dict[str, Tensor]:
        """It leaves in `recycled` what the next pass takes."""
        with full_precision(pair):
            out = {"single": self.single(first_row.to(batch["seq_mask"].dtype))}
            out |= self.structure(out["single"], pair, batch["aatype"], batch["seq_mask"], seed)
        recycled.append(Recycled(first_row, pair, pseudo_beta(batch["aatype"], out["atom_positions"])))
        return out
