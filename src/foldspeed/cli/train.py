"""`foldspeed train`."""

import functools
from pathlib import Path
from typing import Annotated, Any

import typer

import foldspeed
from foldspeed.cli import display
from foldspeed.cli.options import AUTO, BACKENDS, Device, Devices, Out, in_panel, max_msa_as_two, under_launcher
from foldspeed.config import PRESETS
from foldspeed.errors import SettingError
from foldspeed.memory import spare_page_faults

_recipe, _part, _data, _template, _check, _machine = map(
    in_panel, ("Recipe", "What learns", "Data", "Templates", "Validation", "Machines")
)
_SCALING = {
    "initial_scale": "initial_scale",
    "scale_growth_interval": "growth_interval",
    "scale_backoff": "backoff_factor",
    "scale_hysteresis": "hysteresis",
}


def train(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A folder of PDB or mmCIF structures, and alignments.")],
    out: Out,
    weights: Annotated[Path | None, typer.Option(help="Fine-tune DeepMind's, OpenFold's or our own.")] = None,
    preset: Annotated[
        str | None, typer.Option(help=f"{', '.join(PRESETS)}. By default that of the weights, or initial_training.")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The step to stop at, counting earlier runs on OUT: 1000.")] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes every random choice. 0 in a new run.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings, such as OUT/config.toml.")] = None,
    settings: Annotated[list[str] | None, typer.Option("--set", help="Any of those, as train.clip_norm=1.")] = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume with other settings or data.")
    ] = False,
    learning_rate: Annotated[
        float | None, _recipe("With --weights, a fifth of the preset's.", "--learning-rate", "--lr")
    ] = None,
    schedule: Annotated[str | None, _recipe("constant; or linear or cosine, from the warm-up to --steps.")] = None,
    warmup_steps: Annotated[int | None, _recipe("With --weights, 50.")] = None,
    batch_size: Annotated[int | None, _recipe("Examples in each step, over all devices. 1 in a new run.")] = None,
    accumulate: Annotated[int | None, _recipe("Or examples in each step on each device.")] = None,
    crop: Annotated[int | None, _recipe("The most residues of an example.")] = None,
    max_seq: Annotated[int | None, _recipe("Rows of the alignment that are clusters.")] = None,
    max_extra_seq: Annotated[int | None, _recipe("Further rows.")] = None,
    max_msa: Annotated[str | None, _recipe("Both, as 128:1024.")] = None,
    num_recycle: Annotated[int | None, _recipe("Each step draws its recycles from 0 to this.")] = None,
    loss_weights: Annotated[list[str] | None, _recipe("Of a term, as violation=1.", "--loss-weight")] = None,
    freeze: Annotated[list[str] | None, _part("Modules or parameters to keep, such as 'evoformer.blocks.?'.")] = None,
    unfreeze: Annotated[list[str] | None, _part("Those to train after all, such as heads.")] = None,
    lora_rank: Annotated[int | None, _part("Freeze all, and train adapters of this rank.")] = None,
    lora_targets: Annotated[list[str] | None, _part("Their layers: evoformer and structure.", "--lora-target")] = None,
    alignments: Annotated[Path | None, _data("Further alignments: a file or a folder.")] = None,
    msa_mode: Annotated[
        str | None, _data("single_sequence; or to send sequences to a server, mmseqs2_uniref_env or mmseqs2_uniref.")
    ] = None,
    host_url: Annotated[str | None, _data("Send the sequences that lack an alignment to this MMseqs2 server.")] = None,
    database: Annotated[Path | None, _data("Search this FASTA file for those, on this machine.")] = None,
    keep_unaligned: Annotated[
        bool, _data("Learn from a chain with no alignment too, alone.", "--keep-unaligned")
    ] = False,
    skip_unreadable: Annotated[bool, _data("Go on without files that cannot be read.", "--skip-unreadable")] = False,
    templates: Annotated[
        list[Path] | None, _template("Structures or folders. DATA will do.", "--custom-template-path")
    ] = None,
    search_templates: Annotated[bool, _template("Use the server's hits.", "--templates")] = False,
    max_template_date: Annotated[str | None, _template("Pass over hits released after it: 2021-09-30.")] = None,
    max_template_hits: Annotated[int | None, _template("How many each chain draws from: 20.")] = None,
    pdb_hit_file: Annotated[Path | None, _template("An M8 table of hits, from a search of your own.")] = None,
    local_pdb_path: Annotated[Path | None, _template("The folder with the structures of those hits.")] = None,
    validation_fraction: Annotated[float | None, _check("Of the clusters. By default a tenth, rounded down.")] = None,
    cluster_identity: Annotated[float | None, _check("Sequences so alike are of one cluster: 0.4.")] = None,
    validate_every: Annotated[int | None, _check("Steps: 200.")] = None,
    precision: Annotated[str | None, _machine(f"auto, fp32, bf16 or fp16. {AUTO}")] = None,
    backend: Annotated[str | None, _machine(BACKENDS)] = None,
    device: Device = "auto",
    devices: Devices = None,
    dap: Annotated[int, _machine("So many devices share each example, for longer crops.")] = 1,
    zero: Annotated[int, _machine("1, 2 or 3 shards the weights and the optimizer over the devices.")] = 0,
    workers: Annotated[int | None, _machine("Processes that read data for each device. 0 is none.")] = None,
    initial_scale: Annotated[float | None, _machine("The first scale of the loss in fp16: 1024.")] = None,
    scale_growth_interval: Annotated[int | None, _machine("Steps with no overflow that double it: 1000.")] = None,
    scale_backoff: Annotated[float | None, _machine("What an overflow multiplies it by: 0.5.")] = None,
    scale_hysteresis: Annotated[int | None, _machine("The overflows that it takes to lower it: 1.")] = None,
) -> None:
    """Train or fine-tune a model. Run it again on the same OUT to resume."""
    given = dict(locals())
    spare_page_faults()
    from foldspeed.train.toml import steps_of

    with display.reporting(), display.Bar("Training") as bar:
        given["devices"], is_first = under_launcher(devices)
        given |= max_msa_as_two(given.pop("max_msa"))
        given["loss_scaling"] = {name: x for flag, name in _SCALING.items() if (x := given.pop(flag)) is not None}
        given |= {"settings": _pairs(settings, "--set"), "loss_weights": _pairs(loss_weights, "--loss-weight")}
        given |= {x: given[x] or None for x in ("keep_unaligned", "skip_unreadable", "search_templates", "templates")}
        given |= {x: given[x] or None for x in ("freeze", "unfreeze", "lora_targets")}
        last = functools.cache(lambda: steps_of(out).get("steps", 0))  # It is written before the first step.
        path = foldspeed.train(**given, on_step=lambda x: bar.show(x["step"], last(), f"loss {x['loss']:.3f}"))
    if is_first:
        best = path.with_name("best.safetensors")
        display.say(f"The weights are in {path}" + f", and the best by validation in {best}" * best.exists())


def _pairs(items: list[str] | None, flag: str) -> dict[str, Any]:
    from foldspeed.train.toml import value_of

    parts = [item.partition("=") for item in items or ()]
    for name, sign, _ in parts:
        if not sign:
            raise SettingError(f"{flag} is {name!r}. Give a name and a value, with = between them.")
    return {name.strip(): value_of(value.strip()) for name, _, value in parts}
