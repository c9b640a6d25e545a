"""The form of the batches that a result was measured on, so that bare inputs can later take the same step."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from lightning_tcav.data.fields import Batch, fields_of, node_at
from lightning_tcav.data.layout import BatchLayout
from lightning_tcav.data.roles import has_positions
from lightning_tcav.errors import TCAVError


class Field(TypedDict):
    key: int | str
    dtype: str
    shape: list[int]  # Of one example.


class Form(TypedDict):
    """Plain data, which a provenance can hold."""

    input: int | str  # The key or position of the main input.
    dimensions: int | None  # How many it has, if it is an array.
    others: list[Field]  # Labels, and whatever else the model does not read.


def form_of(batch: Batch, layout: BatchLayout) -> Form | None:
    """`None` unless the batch is a tuple or a dict, and one of its fields holds all that the model reads."""
    if not (has_positions(batch) or isinstance(batch, Mapping)):
        return None
    keys, read = dict.fromkeys(path[0] for path in fields_of(batch)), {path[0] for path in layout.inputs}
    others = []
    for key in keys:
        if not isinstance(key, int | str):
            return None
        if key not in read:
            field = node_at(batch, (key,))
            tensor = field if isinstance(field, Tensor) else torch.zeros(1, dtype=torch.int64)
            others.append(Field(key=key, dtype=str(tensor.dtype).removeprefix("torch."), shape=list(tensor.shape[1:])))
    main = next(key for key in keys if key == layout.main[0])
    assert isinstance(main, int | str)
    return Form(input=main, dimensions=getattr(node_at(batch, (main,)), "ndim", None), others=others)


def lacks_labels(batch: Batch, form: Form | None) -> bool:
    if form is None or not form["others"]:
        return False
    if isinstance(form["input"], str):
        return not (isinstance(batch, Mapping) and any(field["key"] in batch for field in form["others"]))
    return not (isinstance(batch, Sequence) and has_positions(batch) and len(batch) > 1)


def completed(batch: Batch, form: Form) -> Batch:
    """A batch of inputs alone, with zeros in place of the labels."""
    inputs = batch[0] if isinstance(batch, Sequence) and has_positions(batch) else batch
    if isinstance(inputs, Tensor | np.ndarray) and form["dimensions"] not in (None, inputs.ndim):
        raise TCAVError(
            f"Got inputs of shape {tuple(inputs.shape)}, but the result was measured on batches with "
            f"{form['dimensions']} axes. Stack the inputs along a first axis, even if there is only one."
        )
    fields: dict[int | str, object] = {form["input"]: inputs}
    if isinstance(inputs, Mapping) and isinstance(form["input"], str):
        fields = dict(inputs)
    size = len(next(iter(fields_of(inputs).values())))  # type: ignore[arg-type]
    for field in form["others"]:
        fields[field["key"]] = torch.zeros(size, *field["shape"], dtype=getattr(torch, field["dtype"]))
    return fields if isinstance(form["input"], str) else tuple(fields[key] for key in sorted(fields))
