"""The full 48 blocks against DeepMind's own results, on seeded weights."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import foldspeed as fs
from foldspeed.ops import autocast
from foldspeed.protein.scores import rmsd
from tests.assets.oracle import compare, seeded_params
from tests.support.devices import needs_gpu, triton
from tests.support.models import ASSETS
from tools.run_case import batch_of

CASES = ASSETS / "oracle/cases"
NAMES = ("monomer_losses", "monomer_templates", "monomer_padded", "multimer")
ci, slow = pytest.mark.ci, pytest.mark.slow


@pytest.fixture(scope="module")
def parameters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oracle")

    def path_for(case):
        meta = json.loads(case["meta"].item())
        if not (path := folder / f"params_{meta['model']}.npz").exists():
            arrays = seeded_params.seeded_params(meta["model"], meta["seed"])
            assert seeded_params.digest(arrays) == meta["params_digest"]
            np.savez(path, **arrays)
        return path

    yield path_for
    for path in folder.iterdir():
        path.unlink()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("monomer_losses", "native"),
        pytest.param("multimer", "native", marks=ci),
        pytest.param("monomer_templates", "native", marks=slow),
        pytest.param("monomer_padded", "native", marks=slow),
        *(pytest.param(name, "triton", marks=[triton, needs_gpu]) for name in NAMES),
        *(pytest.param(name, backend, marks=slow) for name in NAMES for backend in ("reference", "tiled")),
    ],
)
def test_case(name, backend, parameters, tmp_path):
    case, results = np.load(CASES / f"{name}.npz"), tmp_path / "results.npz"
    tool = ASSETS.parents[1] / "tools/run_case.py"
    subprocess.run(
        [sys.executable, tool, CASES / f"{name}.npz", parameters(case), results, "--backend", backend], check=True
    )
    rows = compare.compare(case, np.load(results))
    print(compare.summary(rows))
    assert [row for row in rows if not row.passed] == []
    assert len(rows) == sum(key.startswith(compare.REQUIRED + compare.OPTIONAL) for key in case)


@pytest.mark.parametrize(
    "backend", [pytest.param("native", marks=slow), pytest.param("wide_bf16", marks=slow)], indirect=True
)
def test_one_pass_in_bfloat16_stays_near_float32(backend, parameters):
    case = np.load(CASES / "monomer_templates.npz")
    model, batch = fs.AlphaFold.from_file(parameters(case)), batch_of(case)
    batch["msa_feat"] = batch["msa_feat"][:1]
    exact = torch.from_numpy(case["inter/pass0/atom_positions"][:, 1])

    def distance(name):
        with torch.no_grad(), autocast(torch.bfloat16):
            atoms = fs.accelerate(model, name)(batch)["atom_positions"]
        print(f"{name}: {(found := rmsd(atoms[:, 1], exact, batch['seq_mask']).item()):.3f} Å")
        return found

    ours = distance(backend)
    assert ours > 1e-3, "This was not bfloat16."
    assert ours <= 0.5 or ours <= distance("reference")
