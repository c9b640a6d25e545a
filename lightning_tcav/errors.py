"""The package's exception, and help for wording it."""

import difflib
from collections.abc import Iterable


class TCAVError(ValueError):
    """A configuration, input or file that cannot give a trustworthy result. The message names the fix."""


def suggest(wanted: object, choices: Iterable[object]) -> str:
    """A sentence listing the choices nearest to `wanted`."""
    names = [str(choice) for choice in choices]
    if near := difflib.get_close_matches(str(wanted), names, n=5, cutoff=0.5):
        return f"Did you mean {', '.join(map(repr, near))}?"
    return f"Choose from {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else '.'}"
