"""The package's exception, and help for wording it."""

import difflib
from collections.abc import Iterable

ADAPTER_HINT = "Pass `forward=lambda model, batch: ...`, returning the outputs or {'logits': ..., 'labels': ...}."


class TCAVError(ValueError):
    """A configuration, input or file that cannot give a trustworthy result. The message names the fix."""


class CallFailedError(TCAVError):
    """The user's code failed when we ran it. It may take only one batch size, or need what a validation sets up."""


def suggest(wanted: object, choices: Iterable[object]) -> str:
    """A sentence listing the choices nearest to `wanted`."""
    names = [str(choice) for choice in choices]
    if near := difflib.get_close_matches(str(wanted), names, n=5, cutoff=0.5):
        return f"Did you mean {', '.join(map(repr, near))}?"
    return f"Choose from {', '.join(map(repr, names[:12]))}{', ...' if len(names) > 12 else '.'}"


def plain_text(name: object) -> str:
    """A name that UTF-8 can hold. A file name in a legacy encoding reaches Python with surrogates in it."""
    return str(name).encode(errors="backslashreplace").decode()
