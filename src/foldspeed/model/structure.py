"""The structure module (Algorithm 20): from the single and pair representations to atoms."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foldspeed.config import StructureConfig
from foldspeed.model.point_attention import Band, PointAttention
from foldspeed.nn import Linear
from foldspeed.nn.bands import bands
from foldspeed.nn.dropout import dropout_scale, seeds
from foldspeed.protein.atoms import atom14_to_atom37
from foldspeed.protein.frames import Frames, quaternion_product
from foldspeed.protein.groups import build_atoms


class TorsionNetwork(nn.Module):
    """Seven angles for each residue, as points in the plane whose direction counts (lines 11 to 14)."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.current, self.initial = Linear(width, hidden), Linear(width, hidden)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), Linear(hidden, hidden, "relu"), nn.ReLU(), Linear(hidden, hidden, "zero"))
            for _ in range(2)
        )
        self.angles = Linear(hidden, 14)

    def forward(self, current: Tensor, initial: Tensor) -> Tensor:
        hidden = self.current(current.relu()) + self.initial(initial.relu())
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.angles(hidden.relu()).unflatten(-1, (7, 2))


class StructureModule(nn.Module):
    def __init__(self, config: StructureConfig, pair_width: int, multimer: bool = False) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.single_norm, self.pair_norm = nn.LayerNorm(width), nn.LayerNorm(pair_width)
        self.initial = Linear(width, width)
        self.attention, self.attention_norm = PointAttention(config, pair_width, not multimer), nn.LayerNorm(width)
        self.transition = nn.Sequential(
            Linear(width, width, "relu"),
            nn.ReLU(),
            Linear(width, width, "relu"),
            nn.ReLU(),
            Linear(width, width, "zero"),
        )
        self.transition_norm = nn.LayerNorm(width)
        self.backbone_update = Linear(width, 6, "zero")
        self.torsions = TorsionNetwork(width, config.torsion_width)

    def forward(
        self, single: Tensor, pair: Tensor, aatype: Tensor, mask: Tensor, seed: Tensor | None = None
    ) -> dict[str, Tensor]:
        """single [n, c], pair [rows, n, c], aatype [n] and mask [n] -> the outputs that `AlphaFold` lists."""
        c = self.config
        seed = seeds(seed, 1, self.training, single.device)[0]
        dropout = dropout_scale(seed, c.dropout, c.layers, 2, *single.shape)

        def drop(x: Tensor, layer: int, place: int) -> Tensor:
            return x if dropout is None else x * dropout[layer, place]

        def band(rows: slice) -> Band:
            return self.attention.band(rows, self.pair_norm(pair[rows].to(mask.dtype)), mask)

        # A pair of several bands is normed again in each layer, which spares a copy of it in float32.
        parts = bands(len(pair), pair.shape[1:].numel(), pair.device)
        whole = [band(parts[0])] if len(parts) == 1 else None
        initial = self.single_norm(single)
        single = self.initial(initial)
        quaternion = F.pad(single.new_ones(len(single), 1), (0, 3))
        frames = Frames.from_quaternion(quaternion, single.new_zeros(len(single), 3))
        layers = []
        for layer in range(c.layers):
            update = self.attention(single, whole or map(band, parts), frames)
            single = self.attention_norm(drop(single + update, layer, 0))
            single = self.transition_norm(drop(single + self.transition(single), layer, 1))
            turn, shift = self.backbone_update(single).chunk(2, -1)
            quaternion = F.normalize(quaternion_product(quaternion, F.pad(turn, (1, 0), value=1.0)), dim=-1)
            frames = Frames.from_quaternion(quaternion, frames.apply(shift))
            layers.append((single, *frames))
            # Gradients through a chain of rotations make training unstable.
            quaternion, frames = quaternion.detach(), frames._replace(rotation=frames.rotation.detach())

        singles, rotations, translations = (torch.stack(values) for values in zip(*layers, strict=True))
        backbones = Frames(rotations, translations * c.length_unit)
        raw_angles = self.torsions(singles, initial)
        angles = F.normalize(raw_angles, dim=-1, eps=1e-6)
        groups, atoms = build_atoms(aatype, Frames(*(x[-1] for x in backbones)), angles[-1])
        return {
            "structure_single": single,
            "backbone_frames": backbones.flat(),
            "raw_angles": raw_angles,
            "angles": angles,
            "group_frames": groups.flat(),
            "atom14_positions": atoms,
            "atom_positions": atom14_to_atom37(aatype, atoms),
        }
