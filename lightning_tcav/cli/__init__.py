"""The `lightning-tcav` command."""

from lightning_tcav.cli.commands import main

__all__ = ["main"]
