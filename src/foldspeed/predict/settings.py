"""All that `predict` can be told. The names are those of colabfold_batch's flags."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import date
from typing import Any

from foldspeed.data.server import MODES, PUBLIC
from foldspeed.errors import SettingError
from foldspeed.files import AnyPath

MODEL_TYPES = {"alphafold2": "", "alphafold2_ptm": "_ptm", "alphafold2_multimer_v3": "_multimer_v3"}
_CHOICES = {
    "model_type": ("auto", *MODEL_TYPES),
    "msa_mode": (None, *MODES, "single_sequence"),
    "pair_mode": ("unpaired_paired", "paired", "unpaired"),
    "pair_strategy": ("greedy", "complete"),
    "rank": ("auto", "plddt", "ptm", "iptm", "multimer"),
    "sort_queries_by": ("length", "none", "random"),
}
_FROM_0 = ("num_recycle", "random_seed", "recycle_early_stop_tolerance", "max_extra_seq", "num_relax", "msa_timeout")
_OF_OTHER_TOOLS = ("max_template_hits", "relax_max_iterations", "relax_stiffness", "relax_tolerance")
_FROM_1 = ("num_models", "num_seeds", "num_ensemble", "max_seq", "relax_max_outer_iterations")
# Those that change no result. Files count by their content, in the digest of each job.
_OF_THE_RUN = ("data", "download_weights", "precision", "backend", "device", "devices", "dap", "overwrite")
_OF_THE_INPUT = ("alignments", "templates", "jobname_prefix", "sort_queries_by", "msa_timeout", "use_gpu_relax")
_PLACES = ("host_url", "pdb_hit_file", "initial_guess")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/predict.md says what each means. None leaves it to the model or to the job."""

    data: AnyPath | None = None
    download_weights: bool = False
    model_type: str = "auto"
    num_models: int | None = None
    model_order: Sequence[int] = (1, 2, 3, 4, 5)
    num_recycle: int | None = None
    recycle_early_stop_tolerance: float | None = None
    random_seed: int = 0
    num_seeds: int = 1
    max_seq: int | None = None
    max_extra_seq: int | None = None
    use_dropout: bool = False
    num_ensemble: int = 1
    initial_guess: AnyPath | bool = False

    alignments: AnyPath | None = None
    msa_mode: str | None = None
    host_url: str | None = None
    msa_timeout: float = 3600
    database: AnyPath | None = None
    pair_mode: str = "unpaired_paired"
    pair_strategy: str = "greedy"
    msa_only: bool = False

    templates: AnyPath | Sequence[AnyPath] = ()
    search_templates: bool = False
    max_template_date: str | None = None
    max_template_hits: int = 20
    pdb_hit_file: AnyPath | None = None
    local_pdb_path: AnyPath | None = None

    rank: str = "auto"
    stop_at_score: float = 100
    amber: bool = False
    num_relax: int = 0
    use_gpu_relax: bool = False
    relax_max_iterations: int = 2000
    relax_tolerance: float = 2.39
    relax_stiffness: float = 10.0
    relax_max_outer_iterations: int = 3

    save_single_representations: bool = False
    save_pair_representations: bool = False
    save_recycles: bool = False
    save_all: bool = False
    zip: bool = False
    overwrite: bool = False
    jobname_prefix: str | None = None
    sort_queries_by: str = "length"

    precision: str = "auto"
    backend: str = "auto"
    device: str = "auto"
    devices: int | None = None
    dap: int = 1

    def __post_init__(self) -> None:
        if self.model_type in ("alphafold2_multimer_v1", "alphafold2_multimer_v2"):
            raise SettingError(f"foldspeed does not run {self.model_type}. Use alphafold2_multimer_v3.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise SettingError(
                    f"{_flag(name)} cannot be {value!r}. Choose from {', '.join(filter(None, choices))}."
                )
        for names, least in (((*_FROM_0, *_OF_OTHER_TOOLS), 0), (_FROM_1, 1)):
            for name in names:
                if (value := getattr(self, name)) is not None and not least <= value < 2**62:
                    raise SettingError(f"{_flag(name)} cannot be {value}. Give a number from {least}.")
        if not self.model_order or not {*self.model_order} <= {1, 2, 3, 4, 5}:
            raise SettingError(f"--model-order cannot be {self.model_order}. Give some of 1,2,3,4,5.")
        if (self.num_models or 0) > len({*self.model_order}):
            raise SettingError(f"--num-models is {self.num_models}, but --model-order has fewer. Lower it.")
        if self.max_template_date:
            try:
                object.__setattr__(self, "max_template_date", date.fromisoformat(self.max_template_date).isoformat())
            except ValueError:
                raise SettingError(
                    f"--max-template-date cannot be {self.max_template_date!r}. Write 2021-09-30."
                ) from None
        self._check_together()

    def _check_together(self) -> None:
        if self.msa_mode == "single_sequence" and (self.alignments or self.database or self.host_url):
            raise SettingError("single_sequence would ignore the alignments. Give one or the other.")
        if self.database and self.server:
            raise SettingError("--database and a server were both given. Choose one.")
        if bool(self.pdb_hit_file) != bool(self.local_pdb_path):
            raise SettingError("--pdb-hit-file and --local-pdb-path go together. Give both.")
        if isinstance(self.templates, bool):
            raise SettingError("`templates` takes files or folders. For the server's hits, give search_templates=True.")

    @property
    def server(self) -> str | None:
        """Its address, only if the user has asked for one."""
        return self.host_url or (PUBLIC if self.msa_mode in MODES else None)

    @property
    def relaxed(self) -> float:
        """How many of each job's best."""
        return self.num_relax or (math.inf if self.amber else 0)

    def of_the_results(self) -> dict[str, Any]:
        return {name: x for name, x in asdict(self).items() if name not in (*_OF_THE_RUN, *_OF_THE_INPUT, *_PLACES)}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
