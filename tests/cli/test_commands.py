import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from foldspeed.cli import app
from foldspeed.data import read_structure
from foldspeed.predict import Prediction
from foldspeed.train.toml import read_toml
from tests.support.models import ASSETS, CYTOCHROME

DEMO, WEIGHTS = ASSETS.parents[1] / "examples/demo", ASSETS / "stored/run-v1/weights.safetensors"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_train_then_predict_with_no_further_flag(tmp_path):
    trained = run("train", DEMO, tmp_path / "run", "--preset", "tiny", "--steps", 2, "--seed", 0)
    assert trained.exit_code == 0 and " on native (" in trained.stdout and "Training 2/2 loss" in trained.stdout
    predicted = run("predict", CYTOCHROME[1], tmp_path / "out", "--weights", tmp_path / "run")
    assert predicted.exit_code == 0 and " on native (" in predicted.stdout and "pLDDT=" in predicted.stdout
    (structure,) = (tmp_path / "out").glob("*_rank_001_*.pdb")

    score = [sys.executable, DEMO.parent / "score.py", structure, CYTOCHROME[0], "--picture", tmp_path / "a.png"]
    assert "over 108 residues: lDDT-Cα 0.0" in subprocess.run(score, check=True, capture_output=True, text=True).stdout
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_check_prints_one_object():
    result = run("check", DEMO, "--json")
    found, sequence = json.loads(result.stdout), CYTOCHROME[1].read_text().split()[1]
    structure, alignment = DEMO / "structures/d1cih__.pdb.gz", DEMO / "alignments/d1cih__.a3m"
    assert result.exit_code == 0 and found == {
        "jobs": [{"name": "d1cih__", "chains": [{"sequence": sequence, "copies": 1, "msa_rows": 19}]}],
        "structures": [{"name": "d1cih__", "chains": [{"id": "A", "sequence": sequence, "resolved": 108}]}],
        "problems": [],
        "training": [{"file": str(structure), "chain": "A", "used": True, "reason": f"with {alignment}."}],
    }


def test_check_tells_of_each_chain_whether_it_is_used_and_why():
    lines = run("check", ASSETS / "packaged").stdout.splitlines()
    assert sum(". Used, with " in x for x in lines) == 16 and "Chains that train would use: 16 of 22." in lines
    assert sum(". LEFT OUT, as no alignment has its sequence" in x for x in lines) == 6
    assert "would use: 22 of 22" in run("check", ASSETS / "packaged", "--msa-mode", "single_sequence").stdout


def test_flags_reach_the_saved_settings(tmp_path):
    flags = """--preset tiny --steps 0 --lr 3e-4 --schedule cosine --warmup-steps 7 --accumulate 3 --crop 20
        --max-msa 4:6 --num-recycle 2 --loss-weight violation=0.5 --loss-weight pae=0 --set train.clip_norm=2
        --freeze heads --set dataset.sampling=uniform --freeze *.norm --msa-mode single_sequence
        --validate-every 9"""
    assert run("train", DEMO, tmp_path, *flags.split()).exit_code == 0
    expected = {"batch_size": 3, "loss.violation": 0.5, "loss.pae": 0, "tuning.freeze": ["heads", "*.norm"]}
    expected |= {"train.learning_rate": 3e-4, "train.schedule": "cosine", "train.warmup_steps": 7, "train.clip_norm": 2}
    expected |= {"features.crop": 20, "features.clusters": 4, "features.extra_rows": 6, "features.training_recycles": 2}
    expected |= {"dataset.sampling": "uniform", "dataset.msa_mode": "single_sequence", "validation.every": 9}
    saved = read_toml(tmp_path / "config.toml")
    assert {key: saved[key] for key in expected} == expected


def test_check_exits_1_on_a_problem_and_a_name_stays_text(tmp_path):
    (path := tmp_path / "[bold]:smile:\x1b[2J.fasta").write_text(">a\nMKTAY\n>b\nMK5AY\n")
    as_json, plain = run("check", path, "--json"), run("check", path)
    assert as_json.exit_code == plain.exit_code == 1 and json.loads(as_json.stdout)["problems"][0]["file"] == str(path)
    assert "[bold]:smile:\\x1b[2J.fasta, line 4" in plain.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["train", "absent", "out"], 1, "no such folder"),
        (["train", DEMO, "out", "--preset", "small"], 2, "Choose one of: initial_training"),
        (["train", DEMO, "out", "--batch-size", 0], 2, "batch size cannot be 0"),
        (["train", DEMO, "out", "--initial-scale", "0"], 2, "initial_scale cannot be 0"),
        (["train", DEMO, "out", "--backend", "gpu"], 2, "no backend 'gpu'"),
        (["train", DEMO, "file/out", "--preset", "tiny"], 1, "cannot be the output folder"),
        (["predict", "absent.fasta", "out", "--weights", WEIGHTS], 1, "absent.fasta"),
        (["predict", CYTOCHROME[1], "out", "--weights", "file"], 1, "not a file of weights"),
        (["predict", CYTOCHROME[1], "out", "--weights", WEIGHTS, "--precision", "8"], 2, "no precision '8'"),
        (["predict", CYTOCHROME[1], "out", "--weights", WEIGHTS, "--num-recycle", -1], 2, "cannot be -1"),
        (["predict", CYTOCHROME[1], "out", "--weights", WEIGHTS, "--msa-mode", "hhblits"], 2, "Choose from mmseqs2"),
        (["predict", CYTOCHROME[1], "out", "--data", "."], 1, "Run `foldspeed download`"),
        (
            ["predict", CYTOCHROME[1], "out", "--model-type", "alphafold2_multimer_v2"],
            2,
            "not run alphafold2_multimer_v2",
        ),
        (["predict", CYTOCHROME[1], "out", "--max-msa", "512"], 2, "Give two numbers"),
        (["predict", CYTOCHROME[1], "out", "--templates"], 2, "no sequence is sent unasked"),
        (["predict", CYTOCHROME[1], "out", "--initial-guess", "--zip"], 1, "needs a structure"),
        (["predict", CYTOCHROME[1], "out", "--max-template-date", "May"], 2, "Write 2021-09-30"),
        (["train", DEMO, "out", "--set", "train.learning_rat=1"], 2, "Did you mean train.learning_rate?"),
        (["train", DEMO, "out", "--loss-weight", "violation"], 2, "with = between them"),
        (["train", DEMO, "out", "--lr", "nan"], 2, "train.learning_rate is nan"),
        (["train", DEMO, "out", "--schedule", "step"], 2, "one of linear, cosine, constant"),
        (["train", DEMO, "out", "--accumulate", 2, "--batch-size", 3], 2, "batch of 2, not of 3"),
        (["train", DEMO, "out", "--config", "file"], 1, "file, line 1: This is not TOML"),
        (["train", DEMO, "out", "--preset", "tiny", "--freeze", "trunk"], 2, "Names start with inputs, recycling"),
        (["train", DEMO, "out", "--preset", "tiny", "--freeze", "*"], 2, "nothing to train"),
        (["train", DEMO, "out", "--preset", "tiny", "--lora-rank", 2], 2, "Give --weights"),
        (["train", DEMO, "out", "--preset", "tiny", "--templates"], 2, "no sequence is sent unasked"),
        (["train", DEMO, "out", "--preset", "tiny", "--validation-fraction", 0.2], 2, "all one cluster"),
        (
            ["predict", CYTOCHROME[1], "out", "--weights", WEIGHTS, "--backend", "native", "--precision", "fp16"],
            1,
            "float16",
        ),
    ],
)
def test_a_mistake_ends_with_a_message_and_no_output(tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("Some text.")
    result = run(*arguments)
    assert (result.exit_code, message in result.stderr) == (status, True), result.stderr
    assert not (tmp_path / "out").exists()


def test_a_full_gpu_is_a_message(tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(torch.nn.Module, "to", full)
    result = run("predict", CYTOCHROME[1], tmp_path, "--weights", WEIGHTS)
    assert result.exit_code == 1 and "--device" in result.stderr


def test_a_script_written_for_colabfold_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("foldspeed.report.can_plot", lambda: False)
    flags = """--model-type auto --num-models 1 --model-order 3,1 --num-recycle 1 --recycle-early-stop-tolerance 0
        --random-seed 7 --num-seeds 1 --max-seq 1 --max-extra-seq 1 --max-msa 4:8 --use-dropout --num-ensemble 1
        --pair-mode unpaired --pair-strategy complete --max-template-date 2100-01-01 --max-template-hits 20 --rank ptm
        --stop-at-score 100 --num-relax 0 --save-single-representations --save-pair-representations --save-recycles
        --save-all --overwrite-existing-results --zip --jobname-prefix p --sort-queries-by random --calc-extra-ptm
        --recompile-padding 10 --disable-unified-memory --use-pallas --compile-mode fast"""
    result = run("predict", CYTOCHROME[1], tmp_path, "--weights", WEIGHTS, *flags.split())
    assert result.exit_code == 0 and result.stderr.count("is for JAX") == 4, result.stderr
    assert json.loads((tmp_path / "config.json").read_text())["max_extra_seq"] == 8
    with zipfile.ZipFile(tmp_path / "p_0.result.zip") as files:
        (tag,) = (x.removeprefix("p_0_all_").removesuffix(".pickle") for x in files.namelist() if ".pickle" in x)
        assert tag.startswith("rank_001_") and tag.endswith("_seed_007")
        assert {f"p_0_unrelaxed_{tag}{x}.pdb" for x in ("", ".r0", ".r1")} <= {*files.namelist()}
        assert np.load(files.open(f"p_0_pair_repr_{tag}.npy")).shape[:2] == (108, 108)
        single = pickle.loads(files.read(f"p_0_all_{tag}.pickle"))["representations"]["single"]
        np.testing.assert_array_equal(np.load(files.open(f"p_0_single_repr_{tag}.npy")), single)


def test_verify_tells_weights_that_fold_from_those_that_do_not(monkeypatch):
    result = run("verify", "--weights", WEIGHTS)
    assert result.exit_code == 1 and "is below 0.8" in result.stdout
    (truth,) = read_structure(CYTOCHROME[0])
    monkeypatch.setattr(
        sys.modules["foldspeed.predict.proof"], "fold", lambda *_, **__: Prediction((truth,), np.zeros(108))
    )
    result = run("verify", "--weights", WEIGHTS)
    assert result.exit_code == 0 and "lDDT-Cα 1.000" in result.stdout
