"""Finding a callback's state in a checkpoint that was saved with other concepts.

The concepts' names are part of the `state_key`, since Lightning refuses two callbacks with one key.
"""

import ast
import re
from collections.abc import Collection

_KEY = re.compile(r"(.*), 'concepts': (\[.*\]), ('estimator': .*)")


def closest_key(own: str, saved: Collection[object], claimed: Collection[str]) -> str | None:
    """Of the `saved` keys that differ from `own` only in their concepts, the one that shares the most.

    Args:
        claimed: The keys of the Trainer's callbacks, whose states Lightning restores itself.
    """
    if own in saved:
        return None
    settings, concepts = _split(own)
    free = {key: _split(key) for key in saved if isinstance(key, str) and key not in claimed}
    shared = {key: len(concepts & names) for key, (others, names) in free.items() if others == settings}
    return max((key for key in shared if shared[key]), key=shared.__getitem__, default=None)


def _split(key: str) -> tuple[str, set[str]]:
    match = _KEY.fullmatch(key)
    return (match[1] + match[3], set(ast.literal_eval(match[2]))) if match else (key, set())
