"""Hold a prediction against the experiment: lDDT-Cα, RMSD, and a picture of the two."""

import argparse
from pathlib import Path

import numpy as np
import torch

from foldspeed.data import read_structure
from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.protein.scores import lddt, rmsd, superpose

CA = ATOM_INDEX["CA"]


def draw(
    path: Path, predicted: np.ndarray, true: np.ndarray, numbers: np.ndarray, scores: np.ndarray, title: str
) -> None:
    from matplotlib.figure import Figure

    centre = true.mean(0)
    axes = np.linalg.svd(true - centre, full_matrices=False)[2].T
    axes[:, 2] *= np.linalg.det(axes)  # A rotation, so that helices keep their hand.
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    trace, profile = figure.subplots(1, 2)
    for points, colour, label in ((true, "0.7", "experiment"), (predicted, "tab:blue", "prediction")):
        x, y, _ = ((points - centre) @ axes).T
        trace.plot(x, y, color=colour, label=label, linewidth=4 if label == "experiment" else 1.5)
    trace.set(aspect="equal", xlabel="Å", ylabel="Å", title="Cα trace")
    trace.legend(frameon=False)
    profile.plot(numbers, scores)
    profile.set(ylim=(0, 1.02), xlabel="residue", title="lDDT-Cα")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prediction", type=Path)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("--picture", type=Path, help="a PNG file to write; needs foldspeed[plot]")
    args = parser.parse_args()
    ours = read_structure(args.prediction)[0]
    theirs = next((chain for chain in read_structure(args.experiment) if chain.sequence == ours.sequence), None)
    if theirs is None:
        parser.exit(1, f"No chain of {args.experiment} has the sequence of {args.prediction}.\n")

    (resolved,) = (ours.mask[:, CA] * theirs.mask[:, CA]).nonzero()
    predicted, true = (torch.from_numpy(chain.positions[resolved, CA]).double() for chain in (ours, theirs))
    mask = torch.ones(len(resolved))
    result = f"lDDT-Cα {lddt(predicted, true, mask):.3f}, Cα RMSD {rmsd(predicted, true, mask):.2f} Å"
    print(f"Against the experiment, over {len(resolved)} residues: {result}")
    if args.picture:
        laid, scores = superpose(predicted, true, mask).apply(predicted), lddt(predicted, true, mask, per_residue=True)
        draw(args.picture, laid.numpy(), true.numpy(), resolved + 1, scores.numpy(), result)
        print(f"The picture is in {args.picture}")


if __name__ == "__main__":
    main()
