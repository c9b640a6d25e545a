"""A gallery says what it has no room for."""

import json

import pytest
import torch

from lightning_tcav.data.previews import highlighted, preview
from lightning_tcav.data.roles import Roles


class Words:
    """0 is padding."""

    def decode(self, ids, skip_special_tokens):
        return " ".join(f"w{id_}" for id_ in ids if id_)


def shown(item, tokenizer=None):
    return preview(item, Roles(), tokenizer)["text"]


def test_a_long_text_says_how_much_is_left_out():
    assert shown(("a" * 300, 0)) == "a" * 300
    assert shown(("a" * 1500, 0)) == "a" * 300 + "… (1,200 more characters)"
    assert shown((torch.full((101,), 7), 0), Words()).endswith("… (2 more characters)")


@pytest.mark.parametrize(
    ("peak", "first", "last"),
    [(3, "w1", "… (372 more tokens) …"), (300, "… (236 more tokens) …", "… (136 more tokens) …"), (499, None, "w500")],
)
def test_a_long_texts_map_shows_the_part_with_the_concept(peak, first, last):
    ids, heat = torch.cat([torch.arange(1, 501), torch.zeros(12, dtype=torch.long)]), torch.zeros(512)
    heat[peak] = 5
    pairs = json.loads(highlighted(ids, heat, Words())["tokens"])
    assert [f"w{peak + 1}", 1] in pairs
    assert (pairs[0][0], pairs[-1][0]) == (first or "… (372 more tokens) …", last)
    assert sum(text.startswith("w") for text, _ in pairs) == 128


def test_padding_does_not_count_as_left_out():
    ids = torch.cat([torch.arange(1, 4), torch.zeros(500, dtype=torch.long)])
    assert [text for text, _ in json.loads(highlighted(ids, torch.zeros(503), Words())["tokens"])] == ["w1", "w2", "w3"]


@pytest.mark.parametrize(
    ("shape", "note"),
    [
        ((3, 8, 8), ""),
        ((1, 8, 8), ""),
        ((12, 8, 8), "1 of 12 channels"),
        ((2, 20, 8, 8), "1 of 20 slices, 1 of 2 channels"),
    ],
)
def test_a_picture_says_which_part_it_shows(shape, note):
    assert shown((torch.rand(shape), 0)) == note
