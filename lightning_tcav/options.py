"""The options that every way in shares."""

from lightning_tcav.engine.options import Options

__all__ = ["Options"]
