"""Theoretical receptive fields of any `nn.Module`, traced through PyTorch's operators.

This package imports only PyTorch and NumPy.
"""

from .fields import ReceptiveField, receptive_fields

__all__ = ["ReceptiveField", "receptive_fields"]
