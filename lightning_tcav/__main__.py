"""`python -m lightning_tcav` is the `lightning-tcav` command."""

from lightning_tcav.cli import main

raise SystemExit(main())
