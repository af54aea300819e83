"""Time and peak memory of one `initial_training` step on a real protein, with the MSA and the templates filled up."""

import argparse
import resource
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import foldspeed as fs
from foldspeed.data import read_alignment, read_structure
from foldspeed.features import training_features
from foldspeed.ops import choose, dtype_for
from foldspeed.protein.records import Alignment
from foldspeed.train import Trainer

DATA = Path(__file__).parents[1] / "tests/assets/packaged"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--recycles", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = fs.accelerate(fs.AlphaFold.from_preset("initial_training"), args.backend)
    dtype, sizes = dtype_for(args.precision, args.backend), replace(model.config.features, block_deletion=False)

    (truth,), few = read_structure(DATA / "structures/1a5z_A.pdb.gz"), read_alignment(DATA / "alignments/1a5z_A.a3m")
    rows = np.arange(sizes.clusters + sizes.extra_rows) % len(few.rows)
    alignment = Alignment(few.rows[rows], few.deletions[rows])
    # The chain stands in for its own templates, which changes what is learnt but not what it costs.
    batch = training_features(truth, alignment, sizes, templates=[truth] * sizes.templates, recycles=args.recycles)
    (passes, clusters, residues), extra = batch["msa_mask"].shape, batch["extra_msa"].shape[1]
    print(f"{residues} residues, {clusters} + {extra} rows, {len(batch['template_mask'])} templates, {passes} passes")

    trainer, started = Trainer(model, dtype), time.perf_counter()
    metrics = trainer.step([batch], 1)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{choose(args.backend, 'cpu', dtype)}, {dtype}, {torch.get_num_threads()} threads")
    print(f"loss {metrics['loss']:.3f}, norm {metrics['grad_norm']:.3f}: {seconds:.0f} s, peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
