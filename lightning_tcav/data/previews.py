"""Small stand-ins for examples, to show in a report, with a concept's map laid over them."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from PIL import Image

from lightning_tcav.data.fields import Item, node_at
from lightning_tcav.data.roles import Roles
from lightning_tcav.errors import plain_text

BLANK = dict.fromkeys(("image", "text", "overlay", "tokens"), "")
_SIDE, _LENGTH, _TOKENS = 96, 300, 128
_HIGHLIGHT = np.array([255, 96, 0])
_FAINT = 3.0  # A map whose peak is fewer standard deviations than this is drawn faintly.


class Tokenizer(Protocol):
    def decode(self, ids: list[int], skip_special_tokens: bool) -> str: ...


def preview(item: Item, roles: Roles, tokenizer: Tokenizer | None) -> dict[str, str]:
    """A `text`, or an `image` as a base64 PNG. With an image, the text says what part of the input it shows."""
    return {"image": "", "text": ""} | _image_or_text(item, roles, tokenizer)


def highlighted(value: object, heat: torch.Tensor, tokenizer: Tokenizer | None) -> dict[str, str]:
    """One input under its map: an `overlay` as a base64 PNG, or `tokens` as JSON pairs of a text and a weight."""
    array, weights = _as_array(value), (heat / max(float(heat.max()), _FAINT)).numpy()
    if (
        array.ndim == 1
        and array.shape == weights.shape
        and isinstance(value, torch.Tensor)
        and not value.is_floating_point()
    ):
        return {"overlay": "", "tokens": json.dumps(_weighted_tokens(array, weights, tokenizer), ensure_ascii=False)}
    if weights.ndim < 2 or array.ndim < weights.ndim:
        return {"overlay": "", "tokens": ""}
    if weights.ndim == 3:  # A volume shows the slice where the map peaks.
        depth = int(weights.max((1, 2)).argmax())
        array, weights = array.take(depth, axis=-3), weights[depth]
    grey = np.asarray(_picture(array)[0].convert("L"))[..., None]
    if grey.shape[:2] != weights.shape:
        return {"overlay": "", "tokens": ""}
    share = 0.75 * weights[..., None] ** 2
    return {
        "overlay": _encoded(Image.fromarray((0.8 * grey * (1 - share) + _HIGHLIGHT * share).astype(np.uint8))),
        "tokens": "",
    }


def spatial_shape(inputs: object, positions: Sequence[int], is_sequence: bool) -> tuple[int, ...]:
    """The height and width, or the length, of a batch of inputs for which a layer has these positions."""
    if not isinstance(inputs, torch.Tensor | np.ndarray) or (is_sequence and positions[0] in inputs.shape):
        return tuple(positions)
    shape = tuple(inputs.shape[1:])
    if len(shape) >= 3:
        shape = shape[:-1] if _has_channels_last(shape) else shape[1:]
    if len(positions) == 1 and (len(inputs.shape) < 4 or is_sequence):
        return tuple(positions) if positions[0] in shape else (max(shape),)
    return shape if len(positions) == 1 else shape[-len(positions) :]


def _has_channels_last(shape: Sequence[int]) -> bool:
    return shape[-1] <= 4 < shape[0]


def _image_or_text(item: Item, roles: Roles, tokenizer: Tokenizer | None) -> dict[str, str]:
    texts = [item[key] for key in ("text", "sentence") if key in item] if isinstance(item, Mapping) else []
    value = texts[0] if texts else node_at(item, roles.main_path(item))
    if isinstance(value, str):
        return {"text": _excerpt(plain_text(value))}
    array = _as_array(value)
    if tokenizer is not None and array.ndim == 1:
        return {"text": _excerpt(tokenizer.decode(array.astype(int).tolist(), skip_special_tokens=True))}
    if array.ndim < 2 or array.dtype == object:
        return {"text": _excerpt(np.array2string(array, precision=3, threshold=24, max_line_width=_LENGTH))}
    picture, part = _picture(array)
    return {"image": _encoded(picture), "text": part}


def _excerpt(text: str) -> str:
    rest = len(text) - _LENGTH
    return f"{text[:_LENGTH]}… ({rest:,} more character{'s' * (rest > 1)})" if rest > 0 else text


def _weighted_tokens(ids: np.ndarray, weights: np.ndarray, tokenizer: Tokenizer | None) -> list[tuple[str, float]]:
    """Of a long text, the part around the map's peak, between marks that count the tokens left out."""
    decode = (lambda id_: tokenizer.decode([id_], skip_special_tokens=True)) if tokenizer else str
    texts = [plain_text(decode(id_)) for id_ in ids.astype(int).tolist()]
    pairs = [(text, round(weight, 2)) for text, weight in zip(texts, weights.tolist(), strict=True) if text]
    if len(pairs) <= _TOKENS:
        return pairs
    peak = int(np.argmax([weight for _, weight in pairs]))
    start = min(max(peak - _TOKENS // 2, 0), len(pairs) - _TOKENS)

    def mark(count: int) -> list[tuple[str, float]]:
        return [(f"… ({count:,} more token{'s' * (count > 1)}) …", 0.0)] if count else []

    return mark(start) + pairs[start : start + _TOKENS] + mark(len(pairs) - _TOKENS - start)


def _as_array(value: object) -> np.ndarray:
    return np.asarray(value.detach().cpu().double() if isinstance(value, torch.Tensor) else value)


def _picture(array: np.ndarray) -> tuple[Image.Image, str]:
    """Also what part of `array` it shows, if not all."""
    parts = []
    while array.ndim > 3:  # A volume shows its middle slice.
        parts += [f"1 of {array.shape[1]} slices"] * (array.shape[1] > 1)
        array = array[:, array.shape[1] // 2]
    if array.ndim == 3:
        array = array if _has_channels_last(array.shape) else array.transpose(1, 2, 0)
        parts += [f"1 of {array.shape[2]} channels"] * (array.shape[2] not in (1, 3))
        array = array if array.shape[2] == 3 else array[..., 0]
    array = np.nan_to_num(array.astype(float), posinf=0, neginf=0)
    return Image.fromarray(((array - array.min()) / (np.ptp(array) or 1) * 255).astype(np.uint8)), ", ".join(parts)


def _encoded(image: Image.Image) -> str:
    image.thumbnail((_SIDE, _SIDE))
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
