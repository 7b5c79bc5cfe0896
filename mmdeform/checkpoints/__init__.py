"""Read checkpoints and their metadata, and load their weights into a model."""

from .metadata import Checkpoint
from .pretrained import PretrainedBackbone

__all__ = ["Checkpoint", "PretrainedBackbone"]
