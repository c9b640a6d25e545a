"""Small stand-ins for validation examples, to show in a report."""

import base64
import io
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from PIL import Image

from lightning_tcav.data.fields import Item, node_at
from lightning_tcav.data.roles import Roles
from lightning_tcav.errors import plain_text

_SIDE, _LENGTH = 96, 300


class Tokenizer(Protocol):
    def decode(self, ids: list[int], skip_special_tokens: bool) -> str: ...


def preview(item: Item, roles: Roles, tokenizer: Tokenizer | None) -> dict[str, str]:
    """An `image` as a base64 PNG, or a `text`. The other is empty."""
    return {"image": "", "text": ""} | _image_or_text(item, roles, tokenizer)


def _image_or_text(item: Item, roles: Roles, tokenizer: Tokenizer | None) -> dict[str, str]:
    texts = [item[key] for key in ("text", "sentence") if key in item] if isinstance(item, Mapping) else []
    value = texts[0] if texts else node_at(item, roles.main_path(item))
    if isinstance(value, str):
        return {"text": plain_text(value[:_LENGTH])}
    array = np.asarray(value.detach().cpu().double() if isinstance(value, torch.Tensor) else value)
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
