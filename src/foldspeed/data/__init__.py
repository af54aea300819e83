"""Reading and writing users' files: sequences, alignments, structures and folders of them.

Importing this package does not import torch, so that a dry run is quick.
"""

from foldspeed.data.a3m import read_alignment
from foldspeed.data.dry_run import Survey, survey
from foldspeed.data.examples import Example
from foldspeed.data.fasta import JobChain
from foldspeed.data.jobs import Job, Jobs, read_jobs
from foldspeed.data.loading import load_example
from foldspeed.data.structure import read_structure
from foldspeed.data.templates import Templates, align_template, read_templates
from foldspeed.data.training import TrainingSet, read_training_set
from foldspeed.data.writing import write_pdb, write_structure

__all__ = [
    "Example",
    "Job",
    "JobChain",
    "Jobs",
    "Survey",
    "Templates",
    "TrainingSet",
    "align_template",
    "load_example",
    "read_alignment",
    "read_jobs",
    "read_structure",
    "read_templates",
    "read_training_set",
    "survey",
    "write_pdb",
    "write_structure",
]
