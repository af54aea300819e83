"""Does it learn? Train `tiny` on one family, score it on distant members, then tune it with LoRA on another.

It needs the extra `search`, and Debian's theseus-examples and mmseqs2-examples. Run it again to go on.
"""

import argparse
import gzip
import json
import logging
from pathlib import Path

import torch

import foldspeed as fs
from foldspeed.data import survey
from foldspeed.data.similarity import clusters, identity
from foldspeed.memory import spare_page_faults

FAMILIES = Path("/usr/share/doc/theseus/examples")
UNIPROT = Path("/usr/share/doc/mmseqs2/example-data/DB.fasta.gz")
IDENTITY = 0.7
RECIPE = {"max_seq": 16, "schedule": "cosine", "loss_weights": {"masked_msa": 0.5, "distogram": 1.0}}
FEW_PROTEINS = {"features.mutation_rate": 0.7}


def run(family: str, out: Path, **flags: object) -> Path:
    """The alignments come from a sample of UniProt and the family's largest cluster. There are no templates."""
    found = survey(FAMILIES / family, single_sequence=True).structures
    sequences = {f"{Path(path).name.partition('.')[0]}:{x.id}": x.sequence for path, chains in found for x in chains}
    if not (database := out / f"{family}.fasta").exists():
        roots = clusters(distinct := sorted({*sequences.values()}), IDENTITY)
        own = "".join(f">{i}\n{x}\n" for i, x in enumerate(distinct) if roots[i] == max(roots, key=roots.count))
        database.write_bytes(gzip.decompress(UNIPROT.read_bytes()) + own.encode())
    weights = fs.train(FAMILIES / family, out / family, database=database, cluster_identity=IDENTITY, **flags)

    uses, (first, *_, last) = (map(json.loads, weights.with_name(x).open()) for x in ("data.jsonl", "validation.jsonl"))
    seen = {sequences[x["name"]] for x in uses if x.get("use") == "training"}
    print(f"{family}, step 0 -> {last['step']}: lDDT-Cα {first['lddt_ca']:.3f} -> {last['lddt_ca']:.3f}")
    for name, x in last["examples"].items():
        nearest = max(identity(sequences[name], other) for other in seen)
        before = first["examples"][name]["lddt_ca"]
        print(f"  {name}, {nearest:.0%} identical at most: {before:.3f} -> {x['lddt_ca']:.3f}. TM {x['tm_score']:.2f}")
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lora-steps", type=int, default=300)
    args = parser.parse_args()
    spare_page_faults()
    logging.basicConfig(format="%(message)s")
    args.out.mkdir(parents=True, exist_ok=True)
    start = run(
        "cytochromes",
        args.out,
        preset="tiny",
        steps=args.steps,
        validation_fraction=0.5,
        settings=FEW_PROTEINS,
        **RECIPE,
    )
    usual = {"features.mutation_rate": 0, "validation.examples": 4}
    # The folder also has an alignment of the whole family, which is of no one query.
    tuned = run(
        "trypsins", args.out, weights=start, steps=args.lora_steps, lora_rank=8, settings=usual, skip_unreadable=True
    )

    before, after = (fs.AlphaFold.from_file(path) for path in (start, tuned))
    layers = (name for name, x in before.named_modules() if isinstance(x, torch.nn.Linear))
    adapted = {f"{name}.weight" for name in layers if name.startswith(("evoformer", "structure"))}
    frozen = [(x, after.get_parameter(name)) for name, x in before.named_parameters() if name not in adapted]
    same = sum(torch.equal(x.view(torch.int32), y.view(torch.int32)) for x, y in frozen)
    print(f"Of {len(frozen)} frozen tensors, {same} have every bit as it was.")


if __name__ == "__main__":
    main()
