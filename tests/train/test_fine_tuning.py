import shutil
import signal
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import foldspeed as fs
from foldspeed.nn.base import randomise
from foldspeed.train import Trainer
from foldspeed.train.toml import read_toml
from tests.support.models import ALIGNMENTS, ASSETS, STRUCTURES, small_config, with_features
from tests.support.runs import lines, metrics, outcome

CONFIG = small_config()
HELD_OUT = {"validation_fraction": 0.5, "validate_every": 2, "settings": {"validation.crop": 20}}


def bits(path):
    return {name: x.numpy().tobytes() for name, x in load_file(path).items()}


@pytest.fixture
def start(tmp_path):
    randomise(fs.AlphaFold(CONFIG)).save(tmp_path / "start.safetensors")
    return tmp_path / "start.safetensors"


@pytest.mark.parametrize("more", [{}, {"lora_rank": 2}, {"freeze": "evoformer"} | HELD_OUT], ids=str)
def test_zero_steps_give_back_the_weights_that_came_in(data, start, tmp_path, more):
    assert bits(fs.train(data, tmp_path / "out", weights=start, steps=0, **more)) == bits(start)


@pytest.mark.parametrize(
    ("flags", "learns"),
    [
        ({"freeze": ["evoformer", "*.bias"]}, lambda x: not (x.startswith("evoformer") or x.endswith(".bias"))),
        ({"freeze": "*", "unfreeze": "heads.pae"}, lambda x: x.startswith("heads.pae")),
        (
            {"lora_rank": 2, "lora_targets": ["*.query"], "unfreeze": "single", "freeze": "evoformer"},
            lambda x: x.endswith(".query.weight") or x.startswith("single"),
        ),
    ],
    ids=["most", "a head", "lora"],
)
def test_what_is_frozen_keeps_every_bit_and_a_broken_run_ends_alike(data, start, tmp_path, flags, learns):
    before, after = bits(start), bits(fs.train(data, tmp_path / "whole", weights=start, steps=2, **flags))
    changed = {name for name in before if before[name] != after.pop(name)}
    assert not after and all(map(learns, changed))
    assert len(changed) > 0.6 * sum(learns(x) and not x.startswith("templates") for x in before)
    fs.train(data, tmp_path / "broken", weights=start, steps=1, **flags)
    fs.train(data, tmp_path / "broken", steps=2)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_weights_bring_a_gentler_recipe_but_only_once(data, start, tmp_path):
    for name in ("first", "second"):
        recipe = fs.AlphaFold.from_file(start := fs.train(data, tmp_path / name, weights=start, steps=0)).config.train
        assert (recipe.learning_rate, recipe.warmup_steps, recipe.schedule) == (1e-3, 50, "constant")


def test_the_saved_settings_make_the_same_run(data, start, tmp_path):
    flags = {"lora_rank": 2, "schedule": "cosine", "warmup_steps": 1, "seed": 4, "loss_weights": {"chi": 3}, "crop": 9}
    fs.train(data, tmp_path / "first", weights=start, steps=3, **flags)
    assert [x["learning_rate"] for x in metrics(tmp_path / "first")] == pytest.approx([5e-3, 2.625e-3, 2.5e-4])
    fs.train(data, tmp_path / "second", config=tmp_path / "first/config.toml")
    assert outcome(tmp_path / "second") == outcome(tmp_path / "first")
    assert metrics(fs.train(data, tmp_path / "first", steps=4, **flags).parent)[-1]["learning_rate"] == pytest.approx(
        2.5e-4
    )


def test_flags_go_before_the_file_whose_paths_start_beside_it(data, start, tmp_path):
    (tmp_path / "out").mkdir()
    own = "\ufeffweights = '../start.safetensors'\r\nsteps=1\r\naccumulate=2\r\n[train]\r\nlearning_rate=1#\r\n"
    (path := tmp_path / "out/config.toml").write_bytes(own.encode())
    (line,) = metrics(fs.train(data, tmp_path / "out", config=path, learning_rate=0.05).parent)
    assert len(line["examples"]) == 2 and line["learning_rate"] == pytest.approx(0.001)
    assert path.read_bytes() == own.encode() and (tmp_path / "out/config.whole.toml").exists()
    path.write_text("[features]\ncrop = 'long'\n")
    with pytest.raises(fs.InputError, match=r"config\.toml: features\.crop is 'long'"):
        fs.train(data, tmp_path / "other", config=path)


def test_stored_settings_and_records_of_version_1_open(tmp_path):
    out = shutil.copytree(ASSETS / "stored/tuning-v1", tmp_path / "out")
    (data := tmp_path / "data").mkdir()
    for name in ("d1cih__.pdb.gz", "1A0J_A.pdb.gz"):
        shutil.copy(STRUCTURES / name, data)
    fs.train(data, out, config=out / "config.toml", steps=2)
    assert [x["step"] for x in lines(out / "validation.jsonl")] == [0, 1, 2] and len(metrics(out)) == 2
    shutil.copy(STRUCTURES / "d1crj__.pdb.gz", data)
    shutil.copy(ASSETS / "stored/tuning-v1/data.jsonl", out)
    with pytest.raises(fs.InputError, match=r"other data \(1 new: d1crj__:A\)"):
        fs.train(data, out, steps=3)


def test_validation_starts_before_the_first_step_keeps_the_best_and_changes_nothing(data, start, tmp_path, monkeypatch):
    out = fs.train(data, tmp_path / "out", weights=start, steps=5, learning_rate=0.1, **HELD_OUT).parent
    validated, uses = (
        lines(out / "validation.jsonl"),
        {x["use"]: x["name"] for x in lines(out / "data.jsonl") if "use" in x},
    )
    assert [x["step"] for x in validated] == [0, 2, 4, 5] and len({x["lddt_ca"] for x in validated}) == 4
    assert {*validated[0]["examples"]} == {uses["validation"]} and {"lddt_ca", "tm_score", "rmsd"} < validated[0].keys()
    assert {name for x in metrics(out) for name in x["examples"]} == {uses["training"]}

    best = max(validated, key=lambda x: x["lddt_ca"])
    again = fs.train(data, tmp_path / "again", weights=out / "best.safetensors", steps=0, **HELD_OUT).parent
    assert lines(again / "validation.jsonl") == [best | {"step": 0}]
    seldom = fs.train(
        data, tmp_path / "seldom", weights=start, steps=5, learning_rate=0.1, **HELD_OUT | {"validate_every": 9}
    )
    assert outcome(seldom.parent)[:2] == outcome(out)[:2]


def test_a_run_that_is_stopped_in_its_last_step_is_validated_when_it_goes_on(data, start, tmp_path, monkeypatch):
    step = Trainer.step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", lambda *x: signal.raise_signal(signal.SIGINT) or step(*x))
        fs.train(data, tmp_path / "out", weights=start, steps=1, **HELD_OUT)
    assert [x["step"] for x in lines(fs.train(data, tmp_path / "out").with_name("validation.jsonl"))] == [0, 1]

    before, changed = (tmp_path / "out/best.safetensors").read_bytes(), {"validation.seed": 1, "validation.crop": 9}
    fs.train(data, tmp_path / "out", steps=2, settings=changed, accept_changes=True)
    assert len({name for x in lines(tmp_path / "out/validation.jsonl") for name in x["examples"]}) == 1
    assert (tmp_path / "out/best-until-1.safetensors").read_bytes() == before


def test_a_schedule_spans_the_run_that_it_is_given_for(data, start, tmp_path, monkeypatch, caplog):
    def decay(out):
        saved = read_toml(tmp_path / out / "config.toml")
        return saved["train.decay_start"], saved["train.decay_steps"]

    fs.train(data, tmp_path / "old", weights=start, steps=0)
    monkeypatch.setattr(Trainer, "step", lambda *_: 1 / 0)
    for steps in (100, 900):
        with pytest.raises(ZeroDivisionError):
            fs.train(
                data, tmp_path / "new", config=tmp_path / "old/config.toml", schedule="cosine", steps=steps, workers=0
            )
        assert decay("new") == (50, steps - 50)
    assert "The rate falls" not in caplog.text


def test_plots_and_tensorboard_follow_a_run_through_a_crash(data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(ZeroDivisionError):
        fs.train(data, tmp_path / "out", preset=CONFIG, steps=3, on_step=lambda x: 1 / 0, **HELD_OUT)
    out = fs.train(data, tmp_path / "out", steps=2).parent
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [(x.step, x.value) for x in events.Scalars("loss/loss")] == [(x["step"], x["loss"]) for x in metrics(out)]
    assert [x.step for x in events.Scalars("validation/tm_score")] == [0, 2]
    assert (out / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("own", "asked"), [(True, False), (False, True)])
def test_the_weights_decide_on_the_ptm_head_and_predict_reads_the_result(data, tmp_path, own, asked, monkeypatch):
    monkeypatch.setattr("foldspeed.report.can_plot", lambda: False)
    first, second = (replace(CONFIG, heads=replace(CONFIG.heads, pae=x)) for x in (own, asked))
    fs.AlphaFold(first).save(tmp_path / "start.safetensors")
    fs.train(data, tmp_path / "out", preset=second, weights=tmp_path / "start.safetensors", steps=1)
    (found,) = fs.predict(data / "d.a3m", tmp_path / "found", tmp_path / "out", num_recycle=0)
    assert (found.ptm is not None) == own


def test_the_multimer_trains_on_complexes_and_lone_chains_and_is_scored_by_dockq(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("2gtl.cif.gz", "d1cih__.pdb.gz", "1A0J_A.pdb.gz"):
        shutil.copy(STRUCTURES / name, data)
    config, flags = (
        with_features("tiny_multimer", crop=16, spatial_crop_rate=1.0),
        {"alignments": ALIGNMENTS, "steps": 1},
    )
    out = fs.train(
        data, tmp_path / "all", preset=config, batch_size=3, settings={"dataset.sampling": "uniform"}, **flags
    ).parent
    (line,) = metrics(out)
    assert sorted(line["examples"]) == ["1A0J_A:A", "2gtl:A+B+C+D+E+F+G+H+I+J+K+L", "d1cih__:A"]
    assert line["interface_fape"] > 0 and line["grad_norm"] > 0
    held = {"validation.fraction": 0.7, "validation.crop": 40, "validation.seed": 0}
    fs.train(data, tmp_path / "held", weights=out, settings=held, **flags)
    assert 0 < lines(tmp_path / "held/validation.jsonl")[0]["dockq"] < 0.5


@pytest.mark.parametrize(
    "plan",
    [pytest.param(x, marks=pytest.mark.slow) for x in ({"devices": 2}, {"dap": 2}, {"devices": 2, "zero": 3})],
    ids=str,
)
@pytest.mark.parametrize("kind", ["lora", "multimer"])
def test_several_devices_tune_and_validate_as_one_does(data, start, tmp_path, plan, kind):
    flags = {"weights": start, "steps": 3, "batch_size": 2, "precision": "fp32", "device": "cpu", **HELD_OUT}
    if kind == "multimer":
        randomise(fs.AlphaFold(with_features("tiny_multimer", crop=16))).save(start)
        shutil.copy(STRUCTURES / "2gtl.cif.gz", data)
    flags |= (
        {"alignments": ALIGNMENTS, "freeze": "extra_msa"}
        if kind == "multimer"
        else {"lora_rank": 2, "unfreeze": "heads"}
    )
    one, several = (fs.train(data, tmp_path / name, **flags, **more) for name, more in (("one", {}), ("several", plan)))
    for name, key in (("metrics.jsonl", "loss"), ("validation.jsonl", "rmsd")):
        ours, theirs = ([x[key] for x in lines(path.with_name(name))] for path in (several, one))
        assert ours == pytest.approx(theirs, rel=1e-3)
    ours, theirs, first = (torch.cat([x.flatten() for x in load_file(path).values()]) for path in (several, one, start))
    assert (ours - theirs).norm() < 0.05 * (theirs - first).norm()


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("learning_rate = 0.1", "sets train.learning_rate"),
        ("warmup-steps = 1", "sets train.warmup_steps"),
        ('version = "1"', "Write version = 1"),
        ("version = 2", "Upgrade"),
        (r'weights = "C:\Users\w.npz"', "single quotes"),
        (r'weights = "C:\my\w.npz"', "single quotes"),
    ],
)
def test_a_slip_in_a_file_of_settings_is_given_its_own_cure(data, tmp_path, line, cure):
    (path := tmp_path / "my.toml").write_text(f"{line}\n")
    with pytest.raises(fs.InputError, match=cure):
        fs.train(data, tmp_path / "out", config=path)


def test_a_run_that_is_past_its_steps_says_so_and_keeps_its_record(data, tmp_path, caplog):
    for steps in (2, 1):
        weights = fs.train(data, tmp_path / "out", preset=CONFIG, steps=steps)
    assert "past step 1 already" in caplog.text and read_toml(tmp_path / "out/config.toml")["steps"] == 2
    with pytest.raises(fs.InputError, match="validated nothing"):
        fs.AlphaFold.from_file(weights.with_name("best.safetensors"))


@pytest.mark.parametrize("number", ["9" * 5000, "0x" + "f" * 5000], ids=["decimal", "hexadecimal"])
def test_a_number_too_long_to_print_is_refused_with_its_file(data, tmp_path, number):
    (path := tmp_path / "my.toml").write_text(f"steps = {number}\n")
    with pytest.raises(fs.InputError, match=r"my\.toml: This is not TOML"):
        fs.train(data, tmp_path / "out", config=path)
