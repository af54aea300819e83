"""From sequences and alignments to structures."""

from foldspeed.predict.folding import Prediction, fold
from foldspeed.predict.jobs import predict

__all__ = ["Prediction", "fold", "predict"]
