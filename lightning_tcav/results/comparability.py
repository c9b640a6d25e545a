"""Whether two results measured the same thing."""

import math
from collections.abc import Iterator

from lightning_tcav.results.storage import Json

_SETTINGS = ("output", "estimator", "draws", "test", "seed", "max_per_class")
# Rounding and decoders move each sum by far less than this share of the norm. Replacing one example moves it more.
_SLACK = 2e-3


def differences(old: Json, new: Json) -> Iterator[str]:
    """A line for each way in which two provenances differ, other than the model's weights."""
    settings = [(name, old[name], new[name]) for name in _SETTINGS]
    settings += [("layers", sorted(old["layers"]), sorted(new["layers"]))]
    settings += [(f"pooling at {name!r}", how, new["pooling"].get(name, how)) for name, how in old["pooling"].items()]
    old_targets, new_targets = old["targets"] or {}, new["targets"] or {}
    settings += [(f"target {name!r}", index, new_targets.get(name, index)) for name, index in old_targets.items()]
    if old["read"] != new["read"]:  # Naming the head that was scored anyway changes nothing.
        settings += [("head", old["call"]["head"], new["call"]["head"])]
    sets = [("validation examples", old["validation"], new["validation"])]
    # A drawn pool is a sample of the validation examples, and another machine's last bit may draw another.
    if old["pool_is_given"] or new["pool_is_given"]:
        sets += [("pool", old["pool"], new["pool"])]
    for name, before in old["concepts"].items():
        after = new["concepts"].get(name, before)  # If it has gone, its rows are missing.
        negatives = [record.get("negatives", []) for record in (before, after)]
        settings += [(f"{key} of {name!r}", before.get(key), after.get(key)) for key in ("evidence", "edit", "labels")]
        settings += [(f"sets of negatives of {name!r}", len(negatives[0]), len(negatives[1]))]
        sets += [
            (f"{key} of {name!r}", before[key], after[key])
            for key in ("examples", "column")
            if key in before and key in after
        ]
        sets += [(f"negatives of {name!r}", a, b) for a, b in zip(*negatives, strict=False)]
    yield from (f"{name}: {before!r}, then {after!r}" for name, before, after in settings if before != after)
    for name, before, after in sets:
        distance = math.dist([before["norm"], *before["sums"]], [after["norm"], *after["sums"]])
        if before["count"] != after["count"]:
            yield f"{name}: {before['count']:,}, then {after['count']:,} of them"
        elif distance > _SLACK * max(before["norm"], after["norm"]):
            yield f"{name}: other contents, labels or preprocessing"
        elif before.get("groups") != after.get("groups"):
            yield f"{name}: other groups"
