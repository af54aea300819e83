"""Searching a FASTA file of proteins on this machine, with jackhmmer from pyhmmer."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path

from foldspeed import extras
from foldspeed.data.a3m import parse_alignment
from foldspeed.data.cache import Searches
from foldspeed.errors import InputError
from foldspeed.protein.records import Alignment

log = logging.getLogger(__name__)

_LIMITS = {"E": 1e-4, "incE": 1e-4, "incdomE": 1e-4, "F1": 5e-4, "F2": 5e-5, "F3": 5e-7}  # AlphaFold's.
_MOST_HITS = 10_000


class Database:
    def __init__(self, path: Path) -> None:
        extras.need("search", "--database")
        if not path.is_file():
            raise InputError(path, "There is no such file. Give a FASTA file of proteins, such as UniRef90.")
        self.path, self.cache = path, Searches(f"{path.resolve()} {path.stat().st_size} {path.stat().st_mtime_ns}")

    def search(self, sequences: Sequence[str]) -> list[tuple[Alignment, str]]:
        """As `Server.search`, with no hits for templates."""
        found = []
        for sequence in sequences:
            with self.cache.alone():
                if (texts := self.cache.get(sequence)) is None:
                    self.cache.put(texts := [self._search(sequence)], sequence)
            found.append((parse_alignment(self.cache.path(sequence), texts[0]), ""))
        return found

    def _search(self, sequence: str) -> str:
        from pyhmmer import easel, plan7

        log.info(f"Searching {self.path} for {sequence[:12]}...")
        alphabet = easel.Alphabet.amino()
        query = easel.TextSequence(name="query", sequence=sequence).digitize(alphabet)
        try:
            # It goes through the file as it reads, so a database of any size fits.
            with easel.SequenceFile(self.path, "fasta", digital=True, alphabet=alphabet) as targets:
                hits = plan7.Pipeline(alphabet, **_LIMITS).search_seq(query, targets)  # type: ignore[arg-type]
        except (ValueError, EOFError) as error:
            raise InputError(self.path, f"This is not a FASTA file of proteins ({error}). Give one that is.") from error
        text = io.StringIO()
        text.write(f">query\n{sequence}\n")
        for hit in list(hits.included)[:_MOST_HITS]:
            for found in (domain.alignment for domain in hit.domains.included):
                # Where the query has a dot, the hit's letter is in lower case already.
                row = "-" * (found.hmm_from - 1) + found.target_sequence + "-" * (len(sequence) - found.hmm_to)
                text.write(f">{hit.name} {hit.description or ''}\n{row.replace('*', 'X')}\n")
        return text.getvalue()
