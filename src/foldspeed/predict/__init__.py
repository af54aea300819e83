"""From sequences and alignments to structures."""

from foldspeed.predict.folding import Prediction, Query, fold
from foldspeed.predict.jobs import predict
from foldspeed.predict.settings import Settings

__all__ = ["Prediction", "Query", "Settings", "fold", "predict"]
