"""Small stand-ins for validation examples, to show in a report."""

import base64
import io
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from lightning_tcav.data import loaders
from lightning_tcav.data.batches import main_input
from lightning_tcav.data.validation import ValidationData

_SIDE, _LENGTH = 96, 300


def previews(data: ValidationData, indices: set[int]) -> dict[int, dict[str, str]]:
    """For each index, an `image` as a base64 PNG or a `text`. The other is empty."""
    if loaders.is_indexed(data.loader):
        items = {index: data.dataset[int(index)] for index in indices}
    else:
        items = {i: item for i, item in enumerate(islice(data.items(), max(indices) + 1)) if i in indices}
    tokenizer = getattr(data.collate, "tokenizer", None)
    return {index: {"image": "", "text": ""} | _preview(items.get(index, ""), tokenizer) for index in indices}


def _preview(item: Any, tokenizer: Any) -> dict[str, str]:
    texts = [item[key] for key in ("text", "sentence") if key in item] if isinstance(item, Mapping) else []
    value = texts[0] if texts else main_input(item)
    if isinstance(value, str):
        return {"text": value[:_LENGTH]}
    array = np.asarray(value.detach().cpu().double() if torch.is_tensor(value) else value)
    if tokenizer is not None and array.ndim == 1:
        return {"text": tokenizer.decode(array.astype(int).tolist(), skip_special_tokens=True)[:_LENGTH]}
    if array.ndim < 2 or array.dtype == object:
        return {"text": np.array2string(array, precision=3, threshold=24, max_line_width=_LENGTH)[:_LENGTH]}
    while array.ndim > 3:  # A volume shows its middle slice.
        array = array[:, array.shape[1] // 2]
    if array.ndim == 3:
        array = array if array.shape[2] <= 4 < array.shape[0] else array.transpose(1, 2, 0)
        array = array if array.shape[2] == 3 else array[..., 0]
    array = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
    image = Image.fromarray(((array - array.min()) / (np.ptp(array) or 1) * 255).astype(np.uint8))
    image.thumbnail((_SIDE, _SIDE))
    image.save(buffer := io.BytesIO(), "PNG")
    return {"image": base64.b64encode(buffer.getvalue()).decode()}
