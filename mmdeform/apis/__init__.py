"""The functions that the commands call. They raise `UserError` for invalid input."""

from ..inference.predictor import Predictor
from .ablation import Ablation, ablate
from .runs import TrainResult, evaluate, train

__all__ = ["Ablation", "Predictor", "TrainResult", "ablate", "evaluate", "train"]
