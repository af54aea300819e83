"""Time one pass of model_1_ptm in foldspeed and in DeepMind's JAX code, on the same weights and features, in turns.

JAX needs an environment of its own, and its compile time is not counted:

    python -m venv jax && jax/bin/pip install -r benchmarks/deepmind-requirements.txt
    python benchmarks/deepmind.py jax/bin/python
"""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

SEEDED_PARAMS = Path(__file__).parents[1] / "tests/assets/oracle/seeded_params.py"
DEMO = Path(__file__).parents[1] / "examples/demo"
MODEL = "model_1_ptm"


def serve_jax(folder: Path, blocks: int, precision: str, chunk: int) -> None:
    """Runs in JAX's environment. For each line that it reads, it makes one pass and prints the seconds."""
    import haiku as hk
    import jax
    from alphafold.model import all_atom, config, modules

    def torsions(*args, original=all_atom.atom37_to_torsion_angles, **kwargs):
        """A first residue has no omega. DeepMind's code scales rounding noise to unit length there, and we give 0."""
        found = original(*args, **kwargs)
        return {key: x.at[:, 0, 0].set(0) if key.endswith("sin_cos") else x for key, x in found.items()}

    all_atom.atom37_to_torsion_angles = torsions
    settings = config.model_config(MODEL).model
    changes = {"global_config.bfloat16": precision == "bf16", "global_config.subbatch_size": chunk or None}
    changes |= {"global_config.deterministic": True, "embeddings_and_evoformer.evoformer_num_block": blocks}
    for stack in ("evoformer", "template.template_pair_stack"):
        for way in ("outgoing", "incoming"):
            changes[f"embeddings_and_evoformer.{stack}.triangle_multiplication_{way}.fuse_projection_weights"] = False
    settings.update_from_flattened_dict(changes)

    weights, batch = {}, dict(np.load(folder / "batch.npz"))
    for name, value in np.load(folder / f"{MODEL}.npz").items():
        scope, leaf = name.removeprefix("alphafold/").split("//")
        weights.setdefault(scope, {})[leaf] = value[:blocks] if "evoformer_iteration" in scope else value
    n, batch["template_all_atom_masks"] = len(batch["aatype"]), batch["template_all_atom_mask"]
    for name, shape in (("pos", (n, 37, 3)), ("msa_first_row", (n, 256)), ("pair", (n, n, 128))):
        batch[f"prev_{name}"] = np.zeros(shape, np.float32)

    def network(batch):
        out = modules.AlphaFoldIteration(settings, settings.global_config)({"seq_length": np.zeros(1)}, batch, False)
        scores = out["predicted_lddt"]["logits"], out["predicted_aligned_error"]["logits"]
        return out["structure_module"]["final_atom_positions"], scores

    arguments = jax.device_put((weights, jax.random.PRNGKey(0), batch))
    compiled = jax.jit(hk.transform(network).apply).lower(*arguments).compile()
    print("ready", flush=True)
    for _ in sys.stdin:
        started = time.perf_counter()
        atoms, _ = jax.block_until_ready(compiled(*arguments))
        seconds = time.perf_counter() - started
        np.save(folder / "atoms.npy", np.asarray(atoms, np.float32))
        print(seconds, flush=True)


def apart(first: np.ndarray, second: np.ndarray) -> float:
    return np.sqrt(np.square(first - second)[:, 1].sum(-1).mean())


def compare(args: argparse.Namespace, folder: Path) -> None:
    from foldspeed.memory import spare_page_faults

    spare_page_faults()
    import torch

    import foldspeed as fs
    from foldspeed.bench.subjects import made_up_protein
    from foldspeed.features import PER_PASS, prediction_features
    from foldspeed.ops import autocast, dtype_for

    subprocess.run([sys.executable, SEEDED_PARAMS, MODEL, folder / f"{MODEL}.npz"], check=True)
    source = folder / f"{MODEL}.npz"
    if args.tune:
        flags = {"steps": 1, "crop": 16, "max_seq": 4, "max_extra_seq": 4, "num_recycle": 0, "lora_rank": 4}
        settings = {"train.average_decay": 0, "train.warmup_steps": 0, "train.learning_rate": 0.001}
        source = fs.train(DEMO, folder / "run", weights=source, settings=settings, **flags)
        untuned = fs.AlphaFold.from_file(folder / f"{MODEL}.npz")
        fs.convert(source, folder / f"{MODEL}.npz", overwrite=True)
    model, dtype = fs.AlphaFold.from_file(source), dtype_for(args.precision)
    del model.evoformer.blocks[args.blocks :]
    chain, alignment = made_up_protein(args.residues, 128 + 1024)
    sizes = replace(model.config.features, clusters=128, extra_rows=1024, recycles=0)
    batch = prediction_features(alignment, sizes, templates=[chain] * 4)
    np.savez(folder / "batch.npz", **{key: (x[0] if key in PER_PASS else x).numpy() for key, x in batch.items()})
    if args.tune:
        del untuned.evoformer.blocks[args.blocks :]
        with torch.no_grad():
            first, second = (x(batch, logits=False)["atom_positions"].numpy() for x in (untuned, model))
        print(f"Tuning moved the Cα atoms by {apart(first, second):.2g} Å.")

    for setting in args.settings:
        command = [args.python, __file__, "--serve", folder, str(args.blocks), *setting.split(":")]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as jax:
            if jax.stdout.readline().strip() != "ready":
                sys.exit("DeepMind's code did not start.")
            ours, theirs = [], []
            for _ in range(args.repeats):
                started = time.perf_counter()
                with torch.no_grad(), autocast(dtype):
                    atoms = model(batch, logits=False)["atom_positions"].numpy()
                ours.append(time.perf_counter() - started)
                print(file=jax.stdin, flush=True)
                theirs.append(float(jax.stdout.readline()))
        print(
            f"JAX {setting} {min(theirs):.1f} s, foldspeed in {dtype} {min(ours):.1f} s: "
            f"{min(theirs) / min(ours):.2f}×. "
            f"Their Cα atoms are {apart(atoms, np.load(folder / 'atoms.npy')):.2g} Å apart.",
            flush=True,
        )


def main() -> None:
    if sys.argv[1:2] == ["--serve"]:
        folder, blocks, precision, chunk = sys.argv[2:]
        return serve_jax(Path(folder), int(blocks), precision, int(chunk))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python", help="that of JAX's environment")
    parser.add_argument("--settings", nargs="+", default=["fp32:4"], help="JAX's, as PRECISION:CHUNK. 0 is no chunks.")
    parser.add_argument("--residues", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=48, help="fewer, to find JAX's best setting quickly")
    parser.add_argument("--precision", default="auto", help="ours")
    parser.add_argument("--tune", action="store_true", help="take a step of LoRA first, and give JAX the export")
    parser.add_argument("--repeats", type=int, default=1)
    with tempfile.TemporaryDirectory() as folder:
        return compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
