import itertools
import logging
import shutil
import signal
from dataclasses import replace

import pytest
import torch

import foldspeed as fs
from foldspeed.data import Example
from foldspeed.files import output_folder
from foldspeed.nn.base import randomise
from foldspeed.train import Trainer, loop
from foldspeed.train.folder import RunFolder
from tests.support.models import ASSETS, CYTOCHROME, example, small_config
from tests.support.runs import metrics, outcome

CONFIG = small_config()


def test_a_run_that_is_broken_off_in_any_way_ends_as_the_unbroken_one(data, tmp_path):
    whole, broken, settings = tmp_path / "whole", tmp_path / "broken", {"preset": CONFIG, "seed": 3, "batch_size": 2}
    settings |= {"backend": "tiled"}
    fs.train(data, whole, steps=7, **settings)
    assert [line["step"] for line in metrics(whole)] == list(range(1, 8))
    assert {"loss", "backbone_fape", "violation", "pae"} < metrics(whole)[0].keys()

    handler = signal.getsignal(signal.SIGINT)
    fs.train(data, broken, steps=2, **settings)
    with pytest.raises(KeyboardInterrupt):  # Ctrl-C lets one more step end, and saves it.
        fs.train(data, broken, steps=7, on_step=lambda _: signal.raise_signal(signal.SIGINT))
    assert len(metrics(broken)) == 4 and signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(ZeroDivisionError):  # A crash after an unsaved step, in the middle of a line and of a file.
        fs.train(data, broken, steps=7, on_step=lambda _: 1 / 0)
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    (broken / ".0123456789ab.partial/.tmpabc").mkdir(parents=True)

    fs.train(shutil.move(data, tmp_path / "moved"), broken, steps=7, **settings)
    assert outcome(broken) == outcome(whole) and not list(broken.glob("*.partial"))
    fs.train(tmp_path / "moved", broken, steps=5)
    assert outcome(broken) == outcome(whole)


def test_the_seed_decides_and_torchs_generator_is_left_alone(data, tmp_path):
    state = torch.get_rng_state()
    for seed in (0, 1):
        fs.train(data, tmp_path / str(seed), preset=CONFIG, steps=1, seed=seed)
    assert torch.equal(state, torch.get_rng_state()) and metrics(tmp_path / "0") != metrics(tmp_path / "1")


def test_fine_tuning_starts_its_average_from_the_loaded_weights(data, tmp_path):
    start = randomise(fs.AlphaFold(replace(CONFIG, train=replace(CONFIG.train, learning_rate=1e-7)))).eval()
    start.save(tmp_path / "start.safetensors")
    tuned = fs.AlphaFold.from_file(fs.train(data, tmp_path / "out", steps=1, weights=tmp_path / "start.safetensors"))
    with torch.no_grad():
        torch.testing.assert_close(
            *(model(example(CONFIG))["atom_positions"] for model in (tuned, start)), atol=1e-3, rtol=0
        )
    with pytest.raises(fs.InputError, match="weights of tiny, and do not fit model_3"):
        fs.train(data, tmp_path / "other", preset="model_3", weights=tmp_path / "start.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed 0"),
        ({"batch_size": 3}, "batch size 1"),
        ({"preset": "model_1"}, "preset tiny"),
        ({"preset": small_config(crop=9)}, r"features.crop 14 \(now 9\)"),
        (
            {"learning_rate": 0.1, "freeze": "heads"},
            r"freeze none \(now \['heads'\]\), train.learning_rate 0.005 \(now 0.1",
        ),
        ({"data": ASSETS.parents[1] / "examples/demo"}, r"other data \(1 new: d1cih__:A; 2 gone: a:A, b:A\)"),
        ({"weights": ASSETS / "stored/run-v1"}, "other starting weights"),
    ],
)
def test_resuming_with_other_settings_is_refused(data, tmp_path, change, message):
    settings = {"data": data, "out": tmp_path / "out", "preset": CONFIG, "steps": 0}
    before = fs.train(**settings).read_bytes()
    with pytest.raises(fs.InputError, match=message):
        fs.train(**settings | {"steps": 1} | change)
    assert (tmp_path / "out/weights.safetensors").read_bytes() == before


def test_a_stored_run_of_version_1_resumes(tmp_path):
    out = shutil.copytree(ASSETS / "stored/run-v1", tmp_path / "out")
    stored = metrics(out)
    assert fs.train(ASSETS.parents[1] / "examples/demo", out, steps=len(stored) + 1).is_file()
    assert metrics(out)[:-1] == stored and metrics(out)[-1]["step"] == len(stored) + 1


def test_weights_without_a_checkpoint_and_a_folder_in_use_are_spared(data, tmp_path):
    (tmp_path / "weights.safetensors").write_text("mine")
    with pytest.raises(fs.InputError, match="would overwrite it"):
        fs.train(data, tmp_path, preset=CONFIG)
    with output_folder(tmp_path / "out"), pytest.raises(fs.InputError, match="Another run"):
        fs.train(data, tmp_path / "out", preset=CONFIG)
    assert (tmp_path / "weights.safetensors").read_text() == "mine"


def test_a_bad_file_stops_it_before_any_work_and_a_spare_one_is_noted(data, tmp_path, caplog):
    (data / "spare.a3m").write_text(">q\nMKTAYIAKQR\n>r\nMKTA\n")
    with pytest.raises(fs.InputError, match=r"spare\.a3m, line [34]"):
        fs.train(data, tmp_path / "out", preset=CONFIG)
    assert not (tmp_path / "out").exists()
    (data / "spare.a3m").write_text(">q\nMKTAYIAKQR\n")
    with caplog.at_level(logging.WARNING):
        fs.train(data, tmp_path / "out", preset=CONFIG, steps=0)
    assert "spare.a3m: left over" in caplog.text
    (data / "cut.pdb").write_text("ATOM      1  N\n")
    with pytest.raises(fs.InputError, match="pass --skip-unreadable"):
        fs.train(data, tmp_path / "out", steps=0)
    fs.train(data, tmp_path / "out", steps=0, skip_unreadable=True)
    assert "save the file again. It is left out." in caplog.text


def test_steps_that_are_not_finite_name_the_example_and_end_the_run(tmp_path, monkeypatch, caplog):
    step = Trainer.step

    def spoilt(self, batches, size):
        return step(self, (batch | {"chi_angles": batch["chi_angles"] * torch.nan} for batch in batches), size)

    monkeypatch.setattr(Trainer, "step", spoilt)
    for path in CYTOCHROME:
        shutil.copy(path, tmp_path)
    with pytest.raises(fs.FoldspeedError, match="10 steps in a row"):
        fs.train(tmp_path, tmp_path / "out", preset=CONFIG, steps=20)
    assert "d1cih__:A: loss, chi" in caplog.text and metrics(tmp_path / "out")[-1]["loss"] is None
    assert fs.AlphaFold.from_file(tmp_path / "out").config == CONFIG


def test_of_a_batch_only_the_example_at_fault_is_named(data, tmp_path, monkeypatch, caplog):
    batch = Example.batch

    def spoilt(self, *arguments, **more):
        own = batch(self, *arguments, **more)
        return own | {"chi_angles": own["chi_angles"] * (torch.nan if self.name == "b:A" else 1)}

    monkeypatch.setattr(Example, "batch", spoilt)
    with pytest.raises(fs.FoldspeedError, match="not finite"):
        fs.train(data, tmp_path / "out", preset=CONFIG, steps=1, batch_size=2)
    assert "Not finite for b:A: loss, chi." in caplog.text


def test_changes_are_taken_on_request_and_told_of(data, tmp_path, caplog):
    fs.train(data, tmp_path / "out", preset=CONFIG, steps=1)
    (data / "b.pdb.gz").unlink()
    fs.train(data, tmp_path / "out", steps=2, learning_rate=0.3, accept_changes=True)
    assert "learning_rate 0.005 (now 0.3)" in caplog.text and "(1 gone: b:A)" in caplog.text
    assert metrics(fs.train(data, tmp_path / "out", steps=3).parent)[-1]["learning_rate"] == pytest.approx(0.03)
    with pytest.raises(fs.InputError, match="Resume it as it was, or start"):
        fs.train(data, tmp_path / "out", steps=4, freeze=["heads"], accept_changes=True)


@pytest.mark.ci
def test_workers_change_nothing(data, tmp_path):
    for workers in (0, 2):
        fs.train(data, tmp_path / str(workers), preset=CONFIG, steps=4, batch_size=2, workers=workers)
    assert outcome(tmp_path / "0") == outcome(tmp_path / "2")


def test_it_trains_in_bfloat16(data, tmp_path):
    losses = [
        metrics(fs.train(data, tmp_path / each, preset=CONFIG, steps=3, precision=each).parent)[-1]["loss"]
        for each in ("fp32", "bf16")
    ]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.05)


def test_it_saves_as_time_passes_and_on_sigterm(data, tmp_path, monkeypatch):
    def saved_steps():
        return RunFolder(tmp_path / "out").read().steps

    with pytest.raises(KeyboardInterrupt):
        fs.train(data, tmp_path / "out", preset=CONFIG, steps=9, on_step=lambda _: signal.raise_signal(signal.SIGTERM))
    assert saved_steps() == 2
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)
    with pytest.raises(ZeroDivisionError):
        fs.train(data, tmp_path / "out", steps=9, on_step=lambda _: 1 / 0)
    assert saved_steps() == 3


def test_a_run_that_saved_no_step_leaves_no_weights_and_can_be_corrected(data, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(fs.FoldspeedError, match="Step 1 ran out of memory on"):
        patch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        fs.train(data, tmp_path / "out", preset="tiny", seed=5)
    assert not (tmp_path / "out/weights.safetensors").exists()
    for name in ("out", "clean"):
        fs.train(data, tmp_path / name, preset=CONFIG, steps=1)
    assert outcome(tmp_path / "out") == outcome(tmp_path / "clean")


def test_predictions_in_its_own_folder_are_not_data(data):
    fs.predict(data / "d.a3m", data / "run/prediction", fs.train(data, data / "run", preset=CONFIG, steps=1))
    assert len(metrics(fs.train(data, data / "run", steps=2).parent)) == 2


def test_the_weights_decide_on_templates_and_the_ptm_head(data, tmp_path):
    bare = replace(CONFIG, templates=None, heads=replace(CONFIG.heads, pae=False))
    fs.AlphaFold(bare).save(start := tmp_path / "start.safetensors")
    for steps in (1, 2):
        tuned = fs.AlphaFold.from_file(
            fs.train(data, tmp_path / "out", preset=small_config(crop=9), weights=start, steps=steps)
        )
    assert (tuned.templates, tuned.heads.pae, tuned.config.features.crop) == (None, None, 9)


def test_a_configuration_that_could_not_be_read_back_is_refused_first(data, tmp_path):
    with pytest.raises(fs.SettingError, match="crop is 1000000"):
        fs.train(data, tmp_path / "out", preset=small_config(crop=10**6))
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_a_step_that_cannot_fit_is_refused_before_anything_is_saved(data, tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDSPEED_MEMORY", "0.21")
    with pytest.raises(fs.InputError, match=r"b.pdb.gz: A step on b:A does not fit. 128 residues .* smaller --crop"):
        fs.train(data, tmp_path / "run", preset="tiny", steps=1)
    assert not list((tmp_path / "run").rglob("*.safetensors"))


@pytest.mark.slow
def test_float16_skips_overflows_and_resumes_with_its_scale(data, tmp_path, caplog):
    settings = {"preset": CONFIG, "precision": "fp16", "device": "cpu", "loss_scaling": {"initial_scale": 2**20}}
    with caplog.at_level(logging.INFO, "foldspeed"):
        fs.train(data, tmp_path / "whole", steps=12, **settings)
    lines = metrics(tmp_path / "whole")
    for line, following in itertools.pairwise(lines):
        assert following["loss_scale"] == line["loss_scale"] / (2 if line["grad_norm"] is None else 1)
    assert lines[0]["grad_norm"] is None and lines[-1]["grad_norm"] and "The loss scale is now 524288" in caplog.text
    fs.train(data, tmp_path / "broken", steps=2, **settings)
    fs.train(data, tmp_path / "broken", steps=12)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    with pytest.raises(fs.SettingError, match="Only fp16"):
        fs.train(data, tmp_path / "other", steps=1, **settings | {"precision": "fp32"})


def test_a_scaled_step_in_float16_is_near_the_one_in_float32():
    batch, scaling = example(CONFIG), {"initial_scale": 64}
    half, full = (
        Trainer(randomise(fs.AlphaFold(CONFIG)), x, scaling).step([batch], 1) for x in (torch.half, torch.float)
    )
    assert half.pop("loss_scale") == 64 and half == pytest.approx(full, rel=0.05)
