"""Comparing two results. Importing this does not import torch."""

from lightning_tcav.results.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
