import doctest

import numpy as np
import pytest
import torch

from lightning_tcav import TCAVError, TCAVScore
from lightning_tcav.stats import distribution, metric


@pytest.mark.parametrize("seed", range(5))
def test_streaming_and_merging_equal_the_closed_form(seed):
    torch.manual_seed(seed)
    values, target = torch.randn(90, 4), torch.randint(-1, 4, (90,))
    parts = [TCAVScore(3, 4) for _ in range(3)]  # The third sees nothing, like an idle rank.
    for index, rows in enumerate(torch.randperm(90).split(7 + seed)):
        parts[index % 2].update(values[rows], target[rows])
    states = iter(zip(*(part.metric_state.values() for part in parts), strict=True))
    parts[0].sync(dist_sync_fn=lambda *_, **__: list(next(states)), distributed_available=lambda: True)
    expected = torch.stack([(values[target == k] > 0).double().mean(0) for k in range(3)])
    torch.testing.assert_close(parts[0].positive.double() / parts[0].count[:, None], expected)


def test_nothing_unmeasured_scores_zero():
    score = TCAVScore(4)
    score.update(torch.tensor([0.0, 0.0, torch.nan, 1.0, -1.0]), torch.tensor([0, 0, 1, 1, 3]))
    np.testing.assert_array_equal(score.compute()[:, 0], [np.nan, np.nan, np.nan, 0])


def test_state_made_in_inference_mode_updates_outside_it():
    with torch.inference_mode():
        score = TCAVScore(1)
        score.update(torch.ones(1), torch.zeros(1))
    score.update(-torch.ones(1), torch.zeros(1))
    assert score.compute().item() == 0.5


def test_wrong_shapes_are_named():
    with pytest.raises(TCAVError, match=r"\(examples, 2\)"):
        TCAVScore(3, 2).update(torch.ones(4, 3), torch.zeros(4))


def test_the_docstring_example():
    assert tuple(doctest.testmod(metric)) == (0, 3)


@pytest.mark.parametrize("scale", [1e-8, 1, 1e4])
def test_quantiles_are_within_a_bin_of_numpys(scale):
    values = (torch.randn(5000) + 2.5) * scale
    counts = torch.bincount(distribution.bin_of(values), minlength=distribution.BINS)
    np.testing.assert_allclose(distribution.quantiles(counts), np.percentile(values, distribution.QUANTILES), rtol=0.13)
