"""`foldspeed predict`, with colabfold_batch's flags."""

import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import foldspeed
from foldspeed.cli import display
from foldspeed.cli.options import (
    AUTO,
    BACKENDS,
    Alignments,
    Device,
    Devices,
    Out,
    in_panel,
    max_msa_as_two,
    numbers,
    under_launcher,
)
from foldspeed.memory import spare_page_faults

_BARE = "(no value)"
_MAY_BE_BARE = ("--initial-guess", "--use-pallas")
_OF_JAX = ("recompile_padding", "disable_unified_memory", "use_pallas", "compile_mode")


class Command(TyperCommand):
    """Two flags may come with a value or without."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_bare = [x in _MAY_BE_BARE and y.startswith("-") for x, y in zip(args, [*args[1:], "-"], strict=False)]
        return super().parse_args(ctx, [f"{x}={_BARE}" if y else x for x, y in zip(args, is_bare, strict=True)])


_model, _msa, _template, _relax, _output = map(in_panel, ("Models", "Alignments", "Templates", "Relaxing", "Output"))


def predict(
    input: Annotated[Path, typer.Argument(metavar="INPUT", help="FASTA, CSV, A3M or Stockholm: a file or a folder.")],
    out: Out,
    weights: Annotated[Path | None, _model("A file of weights, or a folder. By default what was downloaded.")] = None,
    data: Annotated[Path | None, _model("A folder with DeepMind's weights in params/.")] = None,
    download_weights: Annotated[bool, _model("Fetch DeepMind's (5.3 GB) if need be.", "--download-weights")] = False,
    model_type: Annotated[str, _model("auto, alphafold2, alphafold2_ptm or alphafold2_multimer_v3.")] = "auto",
    num_models: Annotated[int | None, _model("By default all that there are, up to 5.")] = None,
    model_order: Annotated[str, _model("Which models.")] = "1,2,3,4,5",
    num_recycle: Annotated[int | None, _model("By default 3 for a monomer, and 20 for the multimer.")] = None,
    recycle_early_stop_tolerance: Annotated[float | None, _model("Å. By default 0.5 for the multimer.")] = None,
    random_seed: Annotated[int, _model("The first seed.", "--random-seed", "--seed")] = 0,
    num_seeds: Annotated[int, _model("Each is run with every model.")] = 1,
    use_dropout: Annotated[bool, _model("For other conformations.", "--use-dropout")] = False,
    num_ensemble: Annotated[int, _model("Samples of the alignment that each pass averages.")] = 1,
    initial_guess: Annotated[str | None, _model("A structure to start from. With no value, the input.")] = None,
    rank: Annotated[str, _model("auto, plddt, ptm, iptm or multimer.")] = "auto",
    stop_at_score: Annotated[float, _model("From 0 to 100. A job ends once a prediction passes it.")] = 100,
    alignments: Alignments = None,
    msa_mode: Annotated[
        str | None,
        _msa(
            "single_sequence; or to send sequences to a server, mmseqs2_uniref_env, mmseqs2_uniref or ..._env_envpair."
        ),
    ] = None,
    host_url: Annotated[str | None, _msa("Send sequences to this MMseqs2 server.")] = None,
    msa_timeout: Annotated[float, _msa("Seconds to wait for one search of the server.")] = 3600,
    database: Annotated[Path | None, _msa("Search this FASTA file of proteins, on this machine.")] = None,
    pair_mode: Annotated[str, _msa("unpaired_paired, paired or unpaired.")] = "unpaired_paired",
    pair_strategy: Annotated[
        str, _msa("greedy pairs a species that two chains have; complete, that all have.")
    ] = "greedy",
    msa_only: Annotated[bool, _msa("Write each job's A3M file, and fold nothing.", "--msa-only")] = False,
    max_seq: Annotated[int | None, _msa("Rows that are clusters: 512, or 508 for the multimer.")] = None,
    max_extra_seq: Annotated[int | None, _msa("Further rows: 5120, or 2048 for the multimer.")] = None,
    max_msa: Annotated[str | None, _msa("Both, as 512:5120.")] = None,
    search_templates: Annotated[bool, _template("Use the server's hits.", "--templates")] = False,
    custom_template_path: Annotated[Path | None, _template("A structure, or a folder of them.")] = None,
    max_template_date: Annotated[str | None, _template("Pass over hits released after it: 2021-09-30.")] = None,
    max_template_hits: Annotated[int, _template("How many hits to look at.")] = 20,
    pdb_hit_file: Annotated[Path | None, _template("An M8 table of hits, from a search of your own.")] = None,
    local_pdb_path: Annotated[Path | None, _template("The folder with the structures of those hits.")] = None,
    amber: Annotated[bool, _relax("Relax every prediction, with OpenMM.", "--amber")] = False,
    num_relax: Annotated[int, _relax("Relax so many of each job's best.")] = 0,
    use_gpu_relax: Annotated[bool, _relax("On a GPU.", "--use-gpu-relax")] = False,
    relax_max_iterations: Annotated[int, _relax("Of each minimisation. 0 is no limit.")] = 2000,
    relax_tolerance: Annotated[float, _relax("kcal/mol/nm.")] = 2.39,
    relax_stiffness: Annotated[float, _relax("Of the restraints, in kcal/mol/Å².")] = 10.0,
    relax_max_outer_iterations: Annotated[int, _relax("Rounds, while violations are left.")] = 3,
    save_single_representations: Annotated[bool, _output("As .npy.", "--save-single-representations")] = False,
    save_pair_representations: Annotated[bool, _output("As .npy.", "--save-pair-representations")] = False,
    save_recycles: Annotated[bool, _output("The structure after each pass.", "--save-recycles")] = False,
    save_all: Annotated[bool, _output("All arrays, as a pickle.", "--save-all")] = False,
    calc_extra_ptm: Annotated[bool, _output("Scores of chains and pairs, as always.", "--calc-extra-ptm")] = False,
    zip: Annotated[bool, _output("Pack each job's files into JOB.result.zip.", "--zip")] = False,
    overwrite: Annotated[bool, _output("Fold finished jobs again.", "--overwrite-existing-results")] = False,
    jobname_prefix: Annotated[str | None, _output("Name the jobs PREFIX_0, PREFIX_1 and so on.")] = None,
    sort_queries_by: Annotated[str, _output("length, none or random.")] = "length",
    precision: Annotated[str, typer.Option(help=f"auto, fp32, bf16 or fp16. {AUTO}")] = "auto",
    backend: Annotated[str, typer.Option(help=BACKENDS)] = "auto",
    device: Device = "auto",
    devices: Devices = None,
    dap: Annotated[int, typer.Option(help="So many devices share each job, for longer chains.")] = 1,
    recompile_padding: Annotated[str | None, typer.Option(hidden=True)] = None,
    disable_unified_memory: Annotated[bool, typer.Option("--disable-unified-memory", hidden=True)] = False,
    use_pallas: Annotated[str | None, typer.Option(hidden=True)] = None,
    compile_mode: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Predict structures, with their scores, plots and a page for each job. Run it again to go on with a batch."""
    given = dict(locals())
    spare_page_faults()
    with display.reporting(), display.Bar("Predicting") as bar:
        for name in _OF_JAX:
            if given.pop(name):
                warnings.warn(f"--{name.replace('_', '-')} is for JAX, and has no effect here.", stacklevel=1)
        given |= max_msa_as_two(given.pop("max_msa"))
        del given["calc_extra_ptm"]
        given["templates"], given["devices"] = given.pop("custom_template_path") or (), under_launcher(devices)[0]
        given["model_order"] = tuple(numbers(model_order, "--model-order"))
        given["initial_guess"] = initial_guess == _BARE or initial_guess or False
        foldspeed.predict(**given, on_job=bar.show, keep_results=False)
