import subprocess
import sys
from dataclasses import replace

import pytest

import foldspeed as fs
from foldspeed.files import atomic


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
