import os
import re
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest

import foldspeed as fs
from foldspeed import extras
from foldspeed.files import atomic
from tests.support.models import ASSETS, CYTOCHROME


def imported_by(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout.split()
    )


def test_the_command_line_starts_without_torch():
    assert "torch" not in imported_by("import foldspeed.cli, foldspeed.data")


def test_the_model_and_bench_need_only_torch_and_numpy():
    assert not {"gemmi", "safetensors", "typer"} & imported_by(
        "import foldspeed as fs, foldspeed.bench\nfs.AlphaFold.from_preset('tiny')"
    )


def test_prediction_starts_without_torchs_compiler():
    assert "torch._dynamo" not in imported_by("import foldspeed as fs\nfs.predict")


def test_public_names_are_there_whatever_was_imported_first():
    import foldspeed.predict.jobs
    import foldspeed.train.loop  # noqa: F401

    assert all(hasattr(fs, name) for name in fs.__all__) and callable(fs.predict) and callable(fs.train)


@pytest.mark.parametrize(
    "config", [*fs.config.PRESETS.values(), replace(fs.Config(), templates=None)], ids=lambda x: x.name
)
def test_a_configuration_survives_its_dictionary(config):
    assert fs.Config.from_dict(config.to_dict()) == config


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError), atomic(path) as partial:
        partial.write_text("half of the n")
        raise OSError("No space left on device")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_every_extra_is_one_that_can_be_installed():
    declared = tomllib.loads((ASSETS.parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name: re.match(r"\w+", x[0])[0] for name, x in declared.items() if name != "dev"} == extras.PACKAGES


@pytest.mark.parametrize(("extra", "flags"), [("search", {"database": "x.fasta"}), ("relax", {"amber": True})])
def test_a_missing_extra_names_itself(extra, flags, monkeypatch, tmp_path):
    monkeypatch.setitem(extras.PACKAGES, extra, "absent")
    with pytest.raises(fs.SettingError, match=f"Install the extra `{extra}`"):
        fs.predict(CYTOCHROME[1], tmp_path, ASSETS / "stored/run-v1", **flags)


def test_the_shell_completes_flags():
    asked = {"_FOLDSPEED_COMPLETE": "complete_bash", "COMP_WORDS": "foldspeed train --lora-r", "COMP_CWORD": "2"}
    found = subprocess.run([sys.executable, "-m", "foldspeed"], env=os.environ | asked, capture_output=True, text=True)
    assert found.stdout.split() == ["--lora-rank"]
