"""Does it learn? Train `tiny` on cytochromes, score it on distant ones, then tune it with LoRA on globins.

It needs the extra `search`, and Debian's theseus-examples and mmseqs2-examples. Run it again to go on.
"""

import argparse
import gzip
import json
import logging
import shutil
from pathlib import Path

import torch

import foldspeed as fs
from foldspeed.data import survey
from foldspeed.data.similarity import clusters, identity
from foldspeed.memory import spare_page_faults

CYTOCHROMES = Path("/usr/share/doc/theseus/examples/cytochromes")
PACKAGED = Path(__file__).parents[1] / "tests/assets/packaged"
UNIPROT = Path("/usr/share/doc/mmseqs2/example-data/DB.fasta.gz")
IDENTITY = 0.7
RECIPE = {"max_seq": 16, "schedule": "cosine", "loss_weights": {"masked_msa": 0.5, "distogram": 1.0}}
FEW_PROTEINS = {"features.mutation_rate": 0.7}


def sequences_in(folder: Path) -> dict[str, str]:
    found = survey(folder, single_sequence=True).structures
    return {f"{Path(path).name.partition('.')[0]}:{x.id}": x.sequence for path, chains in found for x in chains}


def database_for(folder: Path, out: Path) -> Path:
    """A sample of UniProt, and the family's largest cluster, which is trained on."""
    if not (database := out / f"{folder.name}.fasta").exists():
        roots = clusters(distinct := sorted({*sequences_in(folder).values()}), IDENTITY)
        own = "".join(f">{i}\n{x}\n" for i, x in enumerate(distinct) if roots[i] == max(roots, key=roots.count))
        database.write_bytes(gzip.decompress(UNIPROT.read_bytes()) + own.encode())
    return database


def run(folder: Path, out: Path, **flags: object) -> Path:
    """There are no templates."""
    family, sequences = folder.name, sequences_in(folder)
    weights = fs.train(folder, out / family, cluster_identity=IDENTITY, **flags)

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
    parser.add_argument("--lora-steps", type=int, default=2000)
    args = parser.parse_args()
    spare_page_faults()
    logging.basicConfig(format="%(message)s")
    args.out.mkdir(parents=True, exist_ok=True)
    database = database_for(CYTOCHROMES, args.out)
    flags = {"preset": "tiny", "steps": args.steps, "validation_fraction": 0.5, "settings": FEW_PROTEINS}
    start = run(CYTOCHROMES, args.out, database=database, **flags, **RECIPE)

    (globins := args.out / "data/globins").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(PACKAGED / "structures/2gtl.cif.gz", globins / "2gtl.cif.gz")
    flags = {"weights": start, "steps": args.lora_steps, "validation_fraction": 0.25, "validate_every": 100}
    flags |= {"lora_rank": 16, "schedule": "cosine", "crop": 160, "settings": {"features.mutation_rate": 0.3}}
    tuned = run(globins, args.out, alignments=PACKAGED / "alignments", **flags)

    before, after = (fs.AlphaFold.from_file(path) for path in (start, tuned))
    layers = (name for name, x in before.named_modules() if isinstance(x, torch.nn.Linear))
    adapted = {f"{name}.weight" for name in layers if name.startswith(("evoformer", "structure"))}
    frozen = [(x, after.get_parameter(name)) for name, x in before.named_parameters() if name not in adapted]
    same = sum(torch.equal(x.view(torch.int32), y.view(torch.int32)) for x, y in frozen)
    print(f"Of {len(frozen)} frozen tensors, {same} have every bit as it was.")


if __name__ == "__main__":
    main()
