"""Keeping our failures from ending the user's run."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("lightning_tcav")


@contextmanager
def surviving(action: str, except_for: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Log a failure of ours, and let the user's run go on."""
    try:
        yield
    except except_for:
        raise
    except Exception:
        log.exception("TCAV could not %s. The run goes on.", action)
