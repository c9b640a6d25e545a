"""Fitting users' names into little room, without making two of them look the same."""

import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar

Name = TypeVar("Name", bound=Hashable)


def class_name(target: object, label: str, noun: str = "class") -> str:
    """A bare number would read as a figure, so it becomes "class 3"."""
    return f"{noun} {label}" if str(target).isdecimal() else label


def width(text: str) -> int:
    """In a terminal's columns, of which Chinese and Japanese characters take two."""
    return len(text) + sum(unicodedata.east_asian_width(character) in "WF" for character in text)


def shortened(names: Iterable[Name], limit: int | None) -> dict[Name, str]:
    """Each name on one line of at most `limit` columns, cut in the middle. Any that then look alike are numbered."""
    texts = {name: _visible(str(name)) for name in names}
    if limit is None:
        return texts
    labels = {name: _cut(text, limit) for name, text in texts.items()}
    uses = Counter(labels.values())
    for number, (name, label) in enumerate(labels.items(), 1):
        if uses[label] > 1:
            labels[name] = _cut(texts[name], limit - len(suffix := f" #{number}")) + suffix
    return labels


def wrapped(text: str, limit: int) -> list[str]:
    """Lines of at most `limit` columns. `textwrap` would count characters."""
    lines = [""]
    for piece in (piece for word in text.split() for piece in _pieces(word, limit)):
        if width(joined := f"{lines[-1]} {piece}".lstrip()) <= limit:
            lines[-1] = joined
        else:
            lines.append(piece)
    return lines


def _visible(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _cut(text: str, limit: int) -> str:
    if width(text) <= limit:
        return text
    return f"{_start(text, limit // 2).rstrip()}…{_start(text[::-1], (limit - 1) // 2)[::-1].lstrip()}"


def _start(text: str, limit: int) -> str:
    text = text[:limit]
    while width(text) > limit:
        text = text[:-1]
    return text


def _pieces(word: str, limit: int) -> Iterator[str]:
    while word:
        yield (piece := _start(word, limit))
        word = word[len(piece) :]
