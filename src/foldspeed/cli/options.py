"""What several commands have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer

from foldspeed.errors import SettingError

AUTO = "auto is bf16 where the device is faster in it."
BACKENDS = "auto, native, triton, tiled or reference."

Out = Annotated[Path, typer.Argument(metavar="OUT", help="The folder for the results. It is made if need be.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:NUMBER or mps. auto is a GPU if there is one.")]
Devices = Annotated[
    int | None,
    typer.Option(help="How many GPUs, or processes on the CPU. Under torchrun or srun, all that it started."),
]
Alignments = Annotated[
    Path | None, typer.Option(help="An A3M or Stockholm file, or a folder of them, matched to the jobs by sequence.")
]


def in_panel(panel: str) -> Any:
    """-> what makes an option of that part of the help, from its text and any names."""
    return lambda text, *names: typer.Option(*names, help=text, rich_help_panel=panel)


def under_launcher(devices: int | None) -> tuple[int | None, bool]:
    """-> the number of devices, and whether this process speaks for the job."""
    from foldspeed.parallel.world import seat

    if (own := seat()) and devices in (None, own.local_size):
        devices = own.size
    return devices, not own or own.rank == 0 or devices == 1


def listed(text: str | None) -> list[str]:
    return (text or "").replace(",", " ").split()


def numbers(text: str | None, flag: str) -> list[int]:
    try:
        return [int(item) for item in listed(text)]
    except ValueError:
        raise SettingError(f"{flag} is {text!r}. Give whole numbers, with commas between them.") from None


def max_msa_as_two(text: str | None) -> dict[str, int]:
    if len(both := numbers((text or "").replace(":", ","), "--max-msa")) != 2 and text:
        raise SettingError(f"--max-msa is {text!r}. Give two numbers, such as 512:5120.")
    return dict(zip(("max_seq", "max_extra_seq"), both, strict=False))
