"""Alignments, templates and true structures in; what the model and its losses read out."""

from foldspeed.features.alignments import single_sequence, unique_rows
from foldspeed.features.batch import PER_PASS, Batch, pad, to_device
from foldspeed.features.complexes import Evidence, complex_training_features
from foldspeed.features.examples import complex_features, prediction_features, training_features
from foldspeed.features.sampling import MSASample

__all__ = [
    "PER_PASS",
    "Batch",
    "Evidence",
    "MSASample",
    "complex_features",
    "complex_training_features",
    "pad",
    "prediction_features",
    "single_sequence",
    "to_device",
    "training_features",
    "unique_rows",
]
