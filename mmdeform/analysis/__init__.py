"""Theoretical and measured receptive fields, and their figures."""

from ..tracing import ReceptiveField, receptive_fields
from .image_view import EffectiveField, ImageView

__all__ = ["EffectiveField", "ImageView", "ReceptiveField", "receptive_fields"]
