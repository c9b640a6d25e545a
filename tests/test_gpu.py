import numpy as np
import pytest
import torch
from helpers import Module, assert_same, concepts, fit, loader, trainer
from test_callback import snapshot, stochastic_module
from test_models import Recurrent, sentences, text_loader
from test_unlearning import WAYS, Plain, batches, judged
from torch import nn

from lightning_tcav import ConceptUnlearning, TCAVCallback, TCAVError, tcav
from lightning_tcav.engine.options import ESTIMATORS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cuda_gives_the_cpus_tables(estimator):
    options = {"estimator": estimator, "audit": True, "subgroups": 1, "max_per_class": 20}
    results = [tcav(Module().to(device), loader(), concepts(), **options) for device in ("cpu", "cuda")]
    for table in ("scores", "subgroups", "interventions", "examples"):
        assert_same(*results, table, tolerance=0.01)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "16-true", "bf16-true"])
def test_half_precision(precision):
    callback = TCAVCallback(concepts())
    trainer(callback, accelerator="cuda", precision=precision).validate(Module(), loader(), verbose=False)
    expected = tcav(Module(), loader(), concepts()).to_frame()
    np.testing.assert_allclose(
        callback.result.to_frame()[["score", "effect"]], expected[["score", "effect"]], atol=0.03
    )


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_cudnn_rnns(kind):
    model, concept = Recurrent(kind, packed=True), {"c": sentences(8, 20, 1)}
    assert_same(*(tcav(model.to(device), text_loader(6), concept) for device in ("cpu", "cuda")), tolerance=0.01)
    assert torch.backends.cudnn.enabled


def test_training_is_bit_identical():
    def train(*callbacks):
        torch.manual_seed(0)
        run = fit(*callbacks, module=stochastic_module(), accelerator="cuda", precision="16-mixed")
        return snapshot(run.lightning_module), torch.cuda.get_rng_state().tolist()

    assert train(TCAVCallback(concepts())) == train()


@pytest.mark.parametrize("way", WAYS)
def test_unlearning_with_a_loss_scaler(way):
    unlearning, model = ConceptUnlearning({"flag": WAYS[way]}), Plain()
    trainer(unlearning, accelerator="cuda", precision="16-mixed", max_epochs=8).fit(model, batches())
    assert abs(judged(model.cpu())[0]) < 0.12


def test_the_first_fsdp_is_refused_with_the_way_out():
    with pytest.raises(TCAVError, match="FSDP2"):
        fit(TCAVCallback(concepts()), accelerator="cuda", strategy="fsdp")
