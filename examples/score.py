"""Hold a prediction against the experiment: lDDT-Cα, RMSD, TM-score, for a complex DockQ, and a picture."""

import argparse
from pathlib import Path

import numpy as np
import torch

from foldspeed.config import FeatureConfig
from foldspeed.data import read_structure
from foldspeed.features import Evidence, complex_training_features, single_sequence
from foldspeed.features.chains import joined
from foldspeed.model.loss.copies import with_nearest_copies
from foldspeed.protein.residues import ATOM_INDEX
from foldspeed.protein.scores import lddt, superpose
from foldspeed.train.validation import SCORES, scores_of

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
    ours, experiment = read_structure(args.prediction), read_structure(args.experiment)
    theirs = [x for x in experiment if x.sequence in {chain.sequence for chain in ours}]
    if [x.sequence for x in theirs[: len(ours)]] != [x.sequence for x in ours]:
        parser.exit(1, f"{args.experiment} does not have the sequences of {args.prediction}, in their order.\n")

    whole = FeatureConfig(crop=sum(len(x.sequence) for x in ours), templates=0)
    batch = complex_training_features(theirs[: len(ours)], lambda x: Evidence(single_sequence(x)), whole, recycles=0)
    atoms = torch.from_numpy(joined(ours).positions)
    batch = with_nearest_copies(atoms, batch)
    (resolved,) = batch["all_atom_mask"][:, CA].numpy().nonzero()
    predicted, true, mask = atoms[resolved, CA], batch["all_atom_positions"][resolved, CA], torch.ones(len(resolved))
    result = ", ".join(
        f"{SCORES[name]} {x:.3f}{' Å' * (name == 'rmsd')}" for name, x in scores_of(atoms, batch).items()
    )
    print(f"Against the experiment, over {len(resolved)} residues: {result}")
    if args.picture:
        laid, scores = superpose(predicted, true, mask).apply(predicted), lddt(predicted, true, mask, per_residue=True)
        draw(args.picture, laid.numpy(), true.numpy(), resolved + 1, scores.numpy(), result)
        print(f"The picture is in {args.picture}")


if __name__ == "__main__":
    main()
