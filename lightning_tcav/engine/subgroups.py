"""Reading the `subgroups` option from a batch."""

from collections.abc import Callable, Mapping, Sized

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lightning_tcav.data.fields import Batch
from lightning_tcav.errors import TCAVError, plain_text


def subgroups_of(field: int | str | Callable[..., object], batch: Batch, size: int) -> NDArray[np.str_]:
    """The name of each example's subgroup."""
    try:
        values = field(batch) if callable(field) else batch[field]  # type: ignore[index]
    except (LookupError, TypeError) as error:
        fields = (
            list(batch) if isinstance(batch, Mapping) else list(range(len(batch))) if isinstance(batch, Sized) else []
        )
        raise TCAVError(f"`subgroups` failed on a batch ({error!r}). Its fields are {fields}.") from error
    names = np.array(values.tolist() if isinstance(values, Tensor) else values).ravel()
    if names.size != size:
        raise TCAVError(f"`subgroups` gave {names.size} values for {size} examples. Name a field with one each.")
    return np.array([plain_text(name) for name in names])
