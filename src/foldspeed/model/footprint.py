"""How much memory a run will take beyond its weights, from the shapes of the tensors that are alive at its peak.

tests/model/test_footprint.py holds these sums to what torch really allocates.
"""

import bisect
from dataclasses import dataclass, replace

import torch

from foldspeed.config import Config, MSAConfig, PairConfig
from foldspeed.ops.shards import channel_groups

_FLOAT = 4
_OVERHEAD = 2e8  # Tiles, the kernels' scratch, code that is loaded on first use, and what the allocator holds back.
_GPU_TILES = 2e9  # A GPU takes far larger tiles, unless the whole tensors are smaller.


@dataclass(frozen=True)
class Footprint:
    """Of one example. `backend` is the one that runs, not "auto", and `rows` is the depth of the whole alignment."""

    config: Config
    backend: str
    dtype: torch.dtype
    residues: int
    rows: int
    templates: int
    recycles: int
    training: bool = False
    on_gpu: bool = False
    dap: int = 1  # So many ranks share the example. The figures are for one of them.

    def total(self) -> float:
        """In bytes. In training the gradients come on top."""
        tensors = self.tensors()
        return _OVERHEAD + tensors + self.on_gpu * min(_GPU_TILES, 4 * tensors)

    def tensors(self) -> float:
        features = (self.recycles + 1) * self.residues * (212 * self._clusters + 20 * self._extra_rows)
        if self.dap == 1:
            return features + (self._training() if self.training else self._prediction())
        return features + (self._training() if self.training else self._prediction()) / self.dap + self._between_ranks()

    def shortfall(self, free: float, cure: str) -> str | None:
        """What to tell the user if this does not fit."""
        if self.total() <= free:
            return None
        longest = bisect.bisect_right(range(1, self.residues), free, key=lambda n: replace(self, residues=n).total())
        cures = [
            cure,
            *(["use --precision bf16"] if self.dtype == torch.float32 else []),
            "spread it over more devices with --dap",
            *(["use --backend auto"] if self.backend == "reference" else []),
        ]
        return (
            f"{self.residues} residues need about {self.total() / 1e9:.2f} GB of memory, but {max(0, free) / 1e9:.2f} "
            f"GB is free, which is enough for {longest}. {', '.join(cures)}, or use a larger machine. "
            "If more is free than that, set FOLDSPEED_MEMORY to the number of GB."
        )

    @property
    def _clusters(self) -> int:
        return min(self.rows, self.config.features.clusters)

    @property
    def _extra_rows(self) -> int:
        return max(1, min(self.rows - self._clusters, self.config.features.extra_rows))

    def _pairs(self, channels: float) -> float:
        return self.residues**2 * channels * self.dtype.itemsize

    def _rows(self, count: int, channels: float) -> float:
        return count * self.residues * channels * self.dtype.itemsize

    def _scores(self, rows: int, keys: int, heads: int) -> float:
        """In float32. Only `reference` stores them."""
        return rows * keys**2 * heads * _FLOAT if self.backend == "reference" else 0

    def _prediction(self) -> float:
        c, rows = self.config, self._clusters + self.templates
        pair, msa = self._pairs(c.pair.width), self._rows(rows, c.msa.width)
        extra = self._rows(self._extra_rows, c.extra_msa.width)
        stages = [
            max(pair * bool(self.recycles) + msa, self._msa_work(c.msa, rows), self._pair_work(c.pair)),
            extra + max(self._msa_work(c.extra_msa, self._extra_rows), self._pair_work(c.pair)),
        ]
        if c.templates and c.multimer:  # One at a time, beside their mean.
            stages.append(2 * self._pairs(c.templates.pair.width) + self._pair_work(c.templates.pair))
        elif c.templates and self.templates:
            stages.append(self.templates * self._pairs(c.templates.pair.width) + self._pair_work(c.templates.pair))
        return pair + msa + self.residues**2 * _FLOAT + max(stages)

    def _between_ranks(self) -> float:
        """What every rank holds whole, and what is in flight."""
        c, n = self.config, self.residues
        msa = max(self._rows(self._clusters, c.msa.width), self._rows(self._extra_rows, c.extra_msa.width))
        operand = self._pairs(c.pair.triangle_width) / (1 if self.backend == "reference" else 4 * self.dap)
        if not self.training:
            return 2 * operand + 2 * msa / self.dap + n * n * _FLOAT * c.msa.heads
        losses = n * n * _FLOAT * (2 * c.pair.width + 64 * (4 + 3 * c.heads.pae) + 420)
        return 3 * operand + 2 * msa / self.dap + losses * (1 - 1 / self.dap)

    def _pair_work(self, c: PairConfig) -> float:
        """The most that a layer on the pair takes beside the pair, going forward."""
        n, planes = self.residues, self._pairs(c.triangle_width)
        if self.backend == "reference":
            attention = 2.2 * self._scores(n, n, c.heads) + 6 * self._pairs(c.width)
            return max(attention, self._pairs((2 * c.transition_factor + 2) * c.width))
        share = 1 / len(channel_groups(c.triangle_width, n, self.dtype.itemsize, 1))
        return planes * {"native": 1 + share, "triton": 1 + 2 * share, "tiled": max(2, 1 + 2 * share)}[self.backend]

    def _msa_work(self, c: MSAConfig, rows: int) -> float:
        if self.backend != "reference":
            return self._rows(rows, c.outer_width) * (2 if self.backend == "native" else 3)
        attention = max(self._scores(rows, self.residues, c.heads), self._column_scores(c, rows))
        hidden = self._rows(rows, (2 * c.transition_factor + 2) * c.width)
        return max(2.2 * attention + 6 * self._rows(rows, c.width), hidden, 2 * self._pairs(c.outer_width**2))

    def _column_scores(self, c: MSAConfig, rows: int) -> float:
        return 0 if c.global_columns else self._scores(self.residues, rows, c.heads)

    def _training(self) -> float:
        c, n, kept, peaks = self.config, self.residues, 0.0, [0.0]
        stacks: list[tuple[int, PairConfig, MSAConfig | None, int]] = [
            (c.msa.blocks, c.pair, c.msa, self._clusters + self.templates),
            (c.extra_msa.blocks, c.pair, c.extra_msa, self._extra_rows),
        ]
        if c.templates and self.templates:
            stacks.append((self.templates * c.templates.blocks, c.templates.pair, None, 0))
            hidden = c.templates.heads * c.templates.head_width
            each = 88 + 2 * c.templates.pair.width + 2 * hidden
            kept += self._pairs(self.templates * each + c.pair.width + 2 * hidden)
        kept += self._pairs(80 + c.pair.width * bool(self.recycles)) + self._rows(self._extra_rows, 25)
        # Backward frees each stack's inputs before it comes to the stack that ran earlier.
        for blocks, pair, msa, rows in reversed(stacks):
            inputs = self._pairs(pair.width) + (self._rows(rows, msa.width) if msa else 0)
            saved = self._saved_by_block(pair, msa, rows)
            kept += blocks * (inputs if c.train.checkpoint_activations else saved)
            # The gradients of the scores: a triangle's beside all that the block saved, the rows' once that is freed.
            triangle = saved * c.train.checkpoint_activations + 2 * self._scores(n, n, pair.heads)
            peaks.append(kept + 3 * inputs + max(triangle, 3 * self._scores(rows, n, msa.heads) if msa else 0))
        # The structure module, the heads and the losses, of which side-chain FAPE is the largest.
        after = 3 * c.pair.width + c.structure.layers * (c.structure.heads + 6) + 64 * (3 + 2 * c.heads.pae) + 420
        return max(*peaks, kept + n * n * after * _FLOAT + n * c.structure.layers * c.structure.width * 20 * _FLOAT)

    def _saved_by_block(self, pair: PairConfig, msa: MSAConfig | None, rows: int) -> float:
        n, wide = self.residues, _FLOAT / self.dtype.itemsize
        saved = 6 * self._pairs(pair.width) + (self._rows(rows, 3 * msa.width + 2 * msa.outer_width) if msa else 0)
        if self.backend == "triton":  # The results of attention's core.
            saved += self._pairs(2 * pair.heads * pair.head_width)
            saved += self._rows(rows, msa.heads * msa.head_width * (2 - msa.global_columns)) if msa else 0
        if self.backend != "reference":
            return saved + self._pairs(pair.triangle_width) * (4 if self.backend == "tiled" else 6)
        scores = 2 * self._scores(n, n, pair.heads)
        saved = self._pairs(pair.width * (30 + 12 * wide + pair.transition_factor))
        if msa:
            scores += self._scores(rows, n, msa.heads) + self._column_scores(msa, rows)
            saved += self._rows(rows, msa.width * (14 + 4 * wide + msa.transition_factor)) + self._pairs(
                msa.outer_width**2
            )
        return saved + scores * (1 if wide == 1 else 1.5)
