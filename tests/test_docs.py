import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from foldspeed.cli import app
from foldspeed.train.command import _of_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(kind):
    return [(page.name, x) for page in PAGES for x in re.findall(rf"```{kind}\n(.*?)```", page.read_text(), re.S)]


SAMPLES, SHELLS = blocks("python"), blocks("sh")


@pytest.mark.parametrize(("page", "code"), SAMPLES, ids=[page for page, _ in SAMPLES])
def test_a_sample_runs(page, code, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(compile(code, page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / target).exists(), target
        assert not heading or f"# {heading.replace('-', ' ')}\n" in (page.parent / target).read_text().lower(), heading


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for path in (ROOT / "examples", ROOT / "examples/demo"):
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.ci
@pytest.mark.parametrize(("page", "lines"), SHELLS, ids=[page for page, _ in SHELLS])
def test_commands_marked_sh_run(page, lines, checkout):
    for line in lines.splitlines():
        result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
        assert result.exit_code == 0, (line, result.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_that_is_shown_has_its_flags(page):
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(rf"foldspeed ({'|'.join(commands)})\b([^`#\n]*)", page.read_text()):
        known = {flag for x in commands[name].params for flag in (*x.opts, *x.secondary_opts)}
        assert {*re.findall(r"--[\w-]+", rest)} <= known | {"--help"}, rest


@pytest.mark.parametrize("name", ["train", "predict"])
def test_every_flag_is_on_its_commands_page(name):
    words = {*re.findall(r"--[\w-]+", (ROOT / "docs" / f"{name}.md").read_text())}
    flags = (x.opts for x in typer.main.get_command(app).commands[name].params if x.opts[0].startswith("--"))
    assert [x for x in flags if not words & {*x}] == []


def test_the_settings_that_are_shown_are_valid(tmp_path):
    for _, text in blocks("toml"):
        (tmp_path / "shown.toml").write_text(text)
        assert _of_file(tmp_path / "shown.toml", 1)


@pytest.mark.ci
def test_the_notebook_ends_in_a_picture(checkout, monkeypatch):
    monkeypatch.setenv("STEPS", "3")
    monkeypatch.setenv("MPLBACKEND", "agg")
    names = {}
    for cell in json.loads((ROOT / "examples/first_structure.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code" and not cell["source"][0].startswith("%pip"):
            exec("".join(cell["source"]), names)
    assert Path("first/structure.png").read_bytes().startswith(b"\x89PNG") and len(names["best"].plddt) == 108
