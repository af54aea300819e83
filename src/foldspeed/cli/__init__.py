"""The `foldspeed` command. Each command imports what it needs, so that `--help` and `check` start without torch."""

import json
from pathlib import Path
from typing import Annotated

import typer

import foldspeed
from foldspeed.cli import display
from foldspeed.cli.options import BACKENDS, Alignments, Device, listed, numbers
from foldspeed.cli.predict import Command, predict
from foldspeed.cli.train import train
from foldspeed.errors import FoldspeedError, SettingError
from foldspeed.files import check_writable, write_text
from foldspeed.memory import spare_page_faults

app = typer.Typer(
    help="Train AlphaFold 2 and predict protein structures, through fused kernels.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"foldspeed {foldspeed.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command()(train)
app.command(cls=Command)(predict)


@app.command()
def download(
    data: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="It takes them in params/. By default the cache.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="A mirror of DeepMind's archive.")] = None,
) -> None:
    """Fetch DeepMind's weights: 5.3 GB, under CC BY 4.0. Run it again to go on after a break."""
    from foldspeed.data.download import download

    with display.reporting(), display.Bar("Downloading") as bar:
        folder = download(data, url, lambda done, total: bar.show(done // 10**6, total // 10**6, "MB"))
    display.say(f"The weights are in {folder}")


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="Any weights that foldspeed reads.")],
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="A .safetensors, .npz or .pt file.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace TARGET.")] = False,
) -> None:
    """Write weights in our format, in DeepMind's (for ColabFold) or in OpenFold's."""
    with display.reporting():
        foldspeed.convert(source, target, overwrite=overwrite)
    display.say(f"The weights are in {target}")


@app.command()
def check(
    input: Annotated[Path, typer.Argument(metavar="INPUT", help="Any file or folder that train or predict takes.")],
    alignments: Alignments = None,
    msa_mode: Annotated[str | None, typer.Option(help="single_sequence, as train would be given it.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")] = False,
) -> None:
    """A dry run: show what train or predict would read, and what they would refuse. Exits 1 on a problem."""
    from foldspeed.data import survey

    with display.reporting():
        if msa_mode not in (None, "single_sequence"):
            raise SettingError("A dry run searches nothing. Give --msa-mode single_sequence, or leave the flag out.")
        found = survey(input, alignments, single_sequence=bool(msa_mode))
    if as_json:
        print(json.dumps(found.to_json()))
    display.show_survey(found, only_remarks=as_json)
    raise typer.Exit(1 if found.problems else 0)


@app.command()
def verify(
    ops: Annotated[
        list[str] | None, typer.Argument(metavar="[OP]...", help="The names of ops, or block. By default all.")
    ] = None,
    backend: Annotated[str | None, typer.Option(help="One or several. By default all that can run.")] = None,
    device: Device = "auto",
    precision: Annotated[str | None, typer.Option(help="Any of fp32, bf16 and fp16. By default all that run.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Leave out the large sizes.")] = False,
    weights: Annotated[Path | None, typer.Option(help="Check these instead, by folding a known protein.")] = None,
) -> None:
    """Check every op of every backend on this machine against float64, or a file of weights. Exits 1 on a miss."""
    if weights:
        from foldspeed.predict.proof import LEAST_LDDT, lddt_of_weights

        with display.reporting():
            if ops or quick:
                raise SettingError("--weights checks a whole model. Leave out the ops and --quick.")
            score = lddt_of_weights(weights, backend or "auto", device, precision or "auto")
        verdict = "passes" if score >= LEAST_LDDT else f"is below {LEAST_LDDT}"
        display.say(f"Yeast cytochrome c: lDDT-Cα {score:.3f} against the experiment, which {verdict}.")
        raise typer.Exit(0 if score >= LEAST_LDDT else 1)
    from foldspeed import verify

    with display.reporting():
        plan = verify.plan(listed(backend), device, listed(precision), ops or (), quick)
        display.show_machine(plan.machine, plan.notes)
        outcomes = {}
        with display.Bar("Checking") as bar:
            for outcome in verify.run(plan):
                outcomes[outcome.check] = outcome
                bar.show(len(outcomes), len(plan.checks))
        display.show_outcomes([outcomes[check] for check in plan.checks])
    raise typer.Exit(0 if verify.has_passed(list(outcomes.values())) else 1)


@app.command()
def bench(
    subjects: Annotated[
        list[str] | None,
        typer.Argument(metavar="[WHAT]...", help="ops, block, model, all, or an op's name. By default ops and block."),
    ] = None,
    residues: Annotated[str, typer.Option(help="One length or several: 128,256,512.")] = "256",
    sequences: Annotated[int, typer.Option(help="Rows of the MSA.")] = 128,
    mode: Annotated[str | None, typer.Option(help="forward, training or both, which is the default.")] = None,
    precision: Annotated[
        str | None, typer.Option(help="fp32, bf16, both, or fp16. By default fp32, and bf16 if it is fast.")
    ] = None,
    threads: Annotated[str | None, typer.Option(help="One count or several. By default torch's own.")] = None,
    backend: Annotated[str, typer.Option(help=f"The one to measure: {BACKENDS}")] = "auto",
    device: Device = "auto",
    against: Annotated[
        str | None,
        typer.Option(
            help="Any of openfold, openfold-eager, openfold-chunked, openfold-compiled, reference, compiled (reference "
            "under torch.compile), tiled, sdpa, cuequivariance and deepspeed; or none. By default, on a CPU openfold "
            "or else reference; on a GPU compiled, and of the last three those that are installed."
        ),
    ] = None,
    preset: Annotated[
        str, typer.Option(help="Gives the widths, the extra rows and the templates.")
    ] = "initial_training",
    repeats: Annotated[int, typer.Option(help="Runs of each side, of which the best counts.")] = 3,
    error: Annotated[bool, typer.Option(help="Compare each side's results with float64.")] = True,
    stock_allocator: Annotated[
        bool,
        typer.Option("--stock-allocator", help="Leave memory settings as Python has them, not as our commands do."),
    ] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write every figure to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw time and memory against length: .png, .svg or .pdf.")] = None,
) -> None:
    """Measure time, peak memory and error on this machine, beside OpenFold or plain PyTorch."""
    if not stock_allocator:
        spare_page_faults()
    from foldspeed import bench, report

    with display.reporting():
        if plot:
            report.check_picture(plot)
        for path in filter(None, (json_file, plot)):
            check_writable(path)
        plan = bench.plan(
            subjects or (),
            residues=numbers(residues, "--residues") or [256],
            sequences=sequences,
            modes=() if mode == "both" else listed(mode),
            precisions=["fp32", "bf16"] if precision == "both" else listed(precision),
            threads=numbers(threads, "--threads"),
            backend=backend,
            device=device,
            against=listed(against),
            preset=preset,
            stock_allocator=stock_allocator,
        )

        def on_case(so_far: bench.Report, newest: list[bench.Result]) -> None:
            display.show_results(newest)
            if json_file:  # After every case, so that a run that is stopped loses little.
                write_text(json_file, json.dumps(so_far.to_json(), indent=1) + "\n")

        display.show_machine(plan.machine, plan.notes)
        found = bench.run(plan, repeats=repeats, errors=error, on_case=on_case)
        if plot:
            report.plot_scaling(found.to_json()["results"], plot)
        if failed := [x for x in found.results if x.failure and x.side.ours]:
            raise FoldspeedError(f"{failed[0].case.subject} failed on {failed[0].side.name}: {failed[0].failure}.")


def main() -> None:
    app(prog_name="foldspeed")
