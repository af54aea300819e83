"""What a batch writes once in its folder: the log, the settings, whom to cite, and the table of all predictions."""

import csv
import io
import json
import logging
import re
import time
from dataclasses import asdict
from pathlib import Path

import foldspeed
from foldspeed.data.tables import SUMMARY, SUMMARY_COLUMNS
from foldspeed.files import append_line, write_text
from foldspeed.predict.results import DONE, read_record
from foldspeed.predict.settings import Settings

log = logging.getLogger(__name__)

_PAPERS = {
    "Jumper2021": ("Highly accurate protein structure prediction with AlphaFold", "10.1038/s41586-021-03819-2"),
    "Evans2021": ("Protein complex prediction with AlphaFold-Multimer", "10.1101/2021.10.04.463034"),
    "Mirdita2022": ("ColabFold: making protein folding accessible to all", "10.1038/s41592-022-01488-1"),
    "Eddy2011": ("Accelerated profile HMM searches", "10.1371/journal.pcbi.1002195"),
    "Eastman2017": (
        "OpenMM 7: Rapid development of high performance algorithms for molecular dynamics",
        "10.1371/journal.pcbi.1005659",
    ),
}


class Folder:
    """One that `is_quiet` writes nothing, for a rank that only helps another."""

    def __init__(self, path: Path, is_quiet: bool = False) -> None:
        self.path, self.is_quiet = path, is_quiet

    def say(self, text: str, level: int = logging.INFO) -> None:
        if not self.is_quiet:
            log.log(level, "%s", text, extra={"from_any_rank": True})
            self.write(text)

    def write(self, text: str) -> None:
        """To log.txt only."""
        now, text = time.time(), re.sub(r"[\x00-\x1f\x7f]", " ", text)
        stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))},{int(now % 1 * 1000):03}"
        append_line(self.path / "log.txt", f"{stamp} {text}")

    def describe(self, settings: Settings, jobs: int, has_multimer: bool) -> None:
        described = {"num_queries": jobs, **asdict(settings), "version": f"foldspeed {foldspeed.__version__}"}
        if self._is_replaceable("config.json", '"num_queries"'):
            write_text(self.path / "config.json", json.dumps(described, indent=4, default=str) + "\n")
        is_used = (not settings.msa_only, has_multimer, settings.server, settings.database, settings.relaxed)
        entries = [
            f"@article{{{key},\n  title = {{{{{title}}}}},\n  author = {{{key[:-4]} and others}},\n"
            f"  year = {{{key[-4:]}}},\n  doi = {{{doi}}}\n}}\n"
            for (key, (title, doi)), used in zip(_PAPERS.items(), is_used, strict=True)
            if used
        ]
        if self._is_replaceable("cite.bibtex", heading := "% What foldspeed used for these results.\n"):
            write_text(self.path / "cite.bibtex", "".join([heading, *entries]))

    def summarise(self) -> None:
        """Of every finished job in the folder, from earlier runs too."""
        table = csv.DictWriter(text := io.StringIO(), SUMMARY_COLUMNS, extrasaction="ignore", lineterminator="\n")
        table.writeheader()
        for path in sorted(self.path.glob(f"*{DONE}")):
            table.writerows((read_record(path) or {}).get("rows", ()))
        if self._is_replaceable(SUMMARY, ",".join(SUMMARY_COLUMNS)):
            write_text(self.path / SUMMARY, text.getvalue())

    def _is_replaceable(self, name: str, sign: str) -> bool:
        if (path := self.path / name).exists() and sign.encode() not in path.read_bytes()[:200]:
            self.say(f"{path} is not written, as a file of yours has that name.", logging.WARNING)
            return False
        return True
