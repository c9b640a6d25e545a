"""Reliance and its verdicts, against closed forms, SciPy and models whose use of a feature is known."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import Known, Module, assert_same, fit, loader, mlp, shifted, table, trainer
from scipy import stats
from test_inputs import pictures, small_cnn, to_tensor
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lightning_tcav import Concept, TCAVCallback, TCAVError, tcav, tcav_checkpoints
from lightning_tcav.stats.reliance import from_changes, holm, within_strata

MARK = 7


def biased(size=900, seed=0, rates=(0.7, 0.1, 0.1)):
    """Features 0 to 2 hint at the class. Feature 7 is a mark, mostly on class 0."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(size) % 3
    x = torch.randn(size, 8, generator=generator) + 1.5 * F.one_hot(y, 8)
    has_mark = torch.rand(size, generator=generator) < torch.tensor(rates)[y]
    x[:, MARK] = 2.0 * has_mark
    return x, y, has_mark


def mark(x):
    x[:, MARK] = 2.0
    return x


def reader_of_marks(weight):
    weights = torch.eye(3, 8)
    weights[0, MARK] = weight
    return Known(weights)


def halves(change, y):
    return np.array([(change[y == k, k].mean() + change[y != k, k].mean()).item() / 2 for k in range(3)])


def truth(model):
    x, y, _ = biased(60_000, 99, rates=(0, 0, 0))
    return halves((model(mark(x.clone())).softmax(1) - model(x).softmax(1)).detach(), y)


def every_evidence(seed=0, **options):
    (_, _, has_mark), (x, y, found) = biased(seed=seed), biased(seed=seed + 5000)
    return {
        "edit": Concept(edit=mark, **options),
        "column": Concept(column=has_mark, **options),
        "labelled": Concept(x[found][:100], labels=y[found][:100], **options),
        "examples": Concept(x[found][:100], **options),
    }


def measured(model, concepts, data=None, **options):
    return tcav(model, data or biased()[:2], concepts, **{"layers": ["hidden"], "draws": 5} | options)


def reliance(*args, **options):
    return measured(*args, **options).to_frame("reliance")


def test_examples_found_in_biased_data_do_not_convict_an_honest_model():
    honest, cheat = (reliance(reader_of_marks(w), every_evidence()).query("target == 0") for w in (0, 1))
    assert honest["evidence"].tolist() == honest["concept"].tolist()
    assert honest["verdict"].tolist()[::3] == ["ignores", "associated"]
    assert "relies" not in honest["verdict"].tolist()
    assert cheat["verdict"].tolist() == ["relies", "relies", "relies", "associated"]
    assert cheat["reliance"][:2].tolist() == pytest.approx([truth(reader_of_marks(1))[0]] * 2, abs=0.04)


def test_an_edit_gives_the_closed_form_on_the_examples_that_it_changes():
    (x, y, has_mark), model = biased(), reader_of_marks(1)
    before, after = model(x[~has_mark]).detach(), model(mark(x[~has_mark])).detach()
    rows = reliance(model, {"c": Concept(edit=mark)})
    changes = torch.cat([after.softmax(1) - before.softmax(1), (before.argmax(1) != after.argmax(1))[:, None]], 1)
    by_class = torch.stack([changes[y[~has_mark] == k].mean(0) for k in range(3)])  # The classes are equally common.
    np.testing.assert_allclose(rows["reliance"], halves(by_class, torch.arange(3)), atol=1e-5)
    np.testing.assert_allclose(rows["flips"], by_class[:, 3].mean(), atol=1e-5)
    assert set(rows["n"]) == {int((~has_mark).sum())}
    one_target = reliance(model, {"c": Concept(edit=mark)}, targets=[0])
    assert one_target["reliance"].item() == pytest.approx(rows["reliance"][0], abs=0.02)


def test_a_column_gives_the_closed_form():
    (x, y, has_mark), model = biased(), reader_of_marks(1)
    p = model(x).softmax(1).detach()
    gaps = torch.stack([p[(y == k) & has_mark].mean(0) - p[(y == k) & ~has_mark].mean(0) for k in range(3)])
    rows = reliance(model, {"c": Concept(column=has_mark)})
    np.testing.assert_allclose(rows["reliance"], halves(gaps, torch.arange(3)), atol=1e-5)


@pytest.fixture(scope="module")
def trials():
    frames = []
    for seed in range(50):
        concepts = {name: concept for name, concept in every_evidence(seed).items() if name != "examples"}
        for weight in (0, 0.6):
            result = measured(reader_of_marks(weight), concepts, biased(seed=seed)[:2], seed=seed, draws=1)
            rows = result.to_frame("reliance").assign(weight=weight, trial=seed)
            frames.append(rows.assign(p_layer=result.to_frame()["p_value"]))
    return pd.concat(frames)


def test_intervals_cover_the_truth(trials):
    rows = trials.query("weight > 0 and evidence != 'labelled'")
    true = truth(reader_of_marks(0.6))[rows["target"]]
    covers = ((rows["reliance_low"] <= true) & (true <= rows["reliance_high"])).groupby(rows["evidence"]).mean()
    assert covers.between(0.89, 1).all()


def test_the_tests_are_free_of_the_class_mix(trials):
    null = trials.query("weight == 0")
    assert (null["verdict"] == "relies").groupby(null["trial"]).any().sum() <= stats.binom.ppf(0.99, 50, 0.05)
    for _, rows in null.query("evidence != 'edit' and target == 0").groupby("evidence"):
        assert stats.kstest(rows["p_layer"], "uniform").pvalue > 0.01


def test_the_estimators_agree_with_scipy():
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(400, 1, generator=generator, dtype=torch.float64) + 0.1
    own, groups = torch.stack([torch.ones(400, 1), torch.zeros(400, 1)], 1).double(), torch.arange(400)
    estimate, expected = from_changes(values, own, groups), stats.ttest_1samp(values[:, 0], 0)
    assert estimate.p_value.item() == pytest.approx(expected.pvalue)
    assert (estimate.value + estimate.margin).item() == pytest.approx(expected.confidence_interval().high)

    has = groups < 120
    estimate = within_strata(has, values, groups * 0, torch.tensor([-1]), groups)
    expected = stats.ttest_ind(values[has, 0], values[~has, 0], equal_var=False)
    assert estimate.p_value.item() == pytest.approx(expected.pvalue, abs=0.005)
    np.testing.assert_allclose(holm(np.array([0.04, np.nan, 0.01, 0.03])), [0.06, np.nan, 0.03, 0.06])


def test_a_paired_interval_agrees_with_the_paired_test():
    x = table(30, 1)[0]
    moved = x + 0.05 * torch.eye(8)[0] + 0.02 * torch.randn(30, 8)
    paired = Concept(moved, groups=range(30), negatives=Concept(x, groups=range(30)))
    rows = measured(Known(), {"paired": paired, "edit": Concept(edit=lambda b: b + 0.02 * torch.eye(8)[0])}).to_frame()
    assert (rows.query("target == 0")[["p_value", "effect_low"]] <= [0.002, 0]).to_numpy().tolist() == [
        [True, False]
    ] * 2


@pytest.mark.parametrize(
    "form",
    [
        lambda has: has.numpy().astype(int),
        lambda has: has.float().tolist(),
        lambda has: [" Yes" if value else "NO" for value in has],
        lambda has: [str(bool(value)) for value in has],
        lambda has: pd.Series(has.numpy(), index=range(900, 0, -1), dtype="boolean"),
        lambda has: pd.Series(has.int().numpy(), dtype="category"),
        lambda has: pd.read_csv(io.StringIO("a\n" + "\n".join("ny"[value] for value in has)))["a"],
        lambda has: lambda batch: batch[0][:, MARK] > 0,
    ],
)
def test_columns_as_people_keep_them(form):
    results = (measured(reader_of_marks(1), {"c": Concept(column=c)}) for c in (form(biased()[2]), biased()[2]))
    assert_same(*results, "reliance", tolerance=0)


@pytest.mark.parametrize("blank", [None, float("nan"), "", "N/A", pd.NA])
def test_missing_values_are_left_out(blank):
    x, y, has_mark = biased()
    column = [blank if row >= 600 else ["no", "yes"][has] for row, has in enumerate(has_mark)]
    whole = reliance(reader_of_marks(1), {"c": Concept(column=column)})
    part = reliance(reader_of_marks(1), {"c": Concept(column=has_mark[:600])}, (x[:600], y[:600]))
    pd.testing.assert_frame_equal(whole.iloc[:, :8], part.iloc[:, :8])


def test_categories_and_numbers_from_a_batchs_keys():
    x, y, has_mark = biased()
    items = [
        {"x": x[i], "y": y[i], "meta": {"site": "ABC"[2 if has_mark[i] else i % 7 % 2], "age": 50 + 10 * x[i, 0]}}
        for i in range(900)
    ]
    concepts = {"site": Concept(column="site"), "age": Concept(column="age")}
    rows = reliance(reader_of_marks(1), concepts, DataLoader(items, 64)).query("target == 0").set_index("concept")
    assert list(rows.index) == ["site: A", "site: B", "site: C", "age"]
    assert (
        rows.loc["site: C", "reliance"] == reliance(reader_of_marks(1), {"c": Concept(column=has_mark)})["reliance"][0]
    )
    p = reader_of_marks(1)(x).softmax(1)[:, 0].detach()
    slopes = [np.polyfit(x[y == k, 0] / x[:, 0].std(correction=0), p[y == k], 1)[0] for k in range(3)]
    assert rows.loc["age", "reliance"] == pytest.approx(slopes[0] / 2 + (slopes[1] + slopes[2]) / 4, abs=1e-4)


def test_a_column_that_is_the_class_is_unclear_and_says_why():
    result = measured(Known(), {"c": Concept(column=biased()[1] == 0)})
    rows = result.to_frame("reliance")
    assert set(rows["verdict"]) == {"unclear"}
    assert rows["reason"].str.startswith("It never varies within a class").all()
    assert result.to_frame()["effect"].isna().all()


def test_a_rare_value_gets_a_cav_from_the_whole_validation_set():
    x, y, has_mark = biased(9000, rates=(0.01, 0.002, 0.002))
    result = measured(reader_of_marks(1), {"c": Concept(column=has_mark)}, (x, y))
    assert result.cav("c", "hidden")[MARK] > 0.95
    assert result.to_frame("reliance")["verdict"][0] == "relies"


@pytest.mark.parametrize("concept", [{"column": lambda b: b[0][:, MARK] > 0}, {"edit": mark}])
def test_groups_and_repeats_count_once(concept):
    def width(x, y, **options):
        rows = reliance(reader_of_marks(1), {"c": Concept(**concept, **options)}, (x, y, torch.arange(len(x)) % 300))
        return (rows["reliance_high"] - rows["reliance_low"])[0]

    x, y, _ = biased(300)
    copies, near = x.repeat(6, 1), x.repeat(6, 1) + 1e-3 * torch.randn(1800, 8) * (torch.arange(8) < MARK)
    assert width(copies, y.repeat(6)) == pytest.approx(width(x, y), rel=0.03)
    assert width(near, y.repeat(6), groups=2) == pytest.approx(width(x, y), rel=0.03)
    assert width(near, y.repeat(6)) < width(x, y) / 2


def test_repeated_concept_examples_count_once():
    few = table(8, 4)[0]
    once, repeated = (tcav(mlp(), table(), {"c": examples}).to_frame() for examples in (few, few.repeat(5, 1)))
    np.testing.assert_allclose(repeated[["effect_low", "p_value"]], once[["effect_low", "p_value"]], atol=1e-4)
    assert set(tcav(mlp(), table(), {"c": few[:1].repeat(40, 1)}).to_frame("reliance")["verdict"]) == {"unclear"}


def test_a_term_added_to_all_logits_changes_nothing():
    class Shifted(Known):
        def forward(self, x):
            hidden = self.hidden(x)
            return (hidden + 0.2 * torch.sin(hidden)) @ self.weights.T + 10 * hidden[:, 5:6]

    concepts = every_evidence() | {"idle": shifted(5, 100), "used": shifted(0, 100)}
    assert_same(*(measured(kind(reader_of_marks(1).weights.data), concepts) for kind in (Known, Shifted)), "reliance")


def test_a_random_edit_is_seeded_for_each_example():
    def scratch(x):
        return x + torch.rand(()) * torch.eye(8)[0] + np.random.rand()

    data = TensorDataset(*biased(300)[:2])
    one, other = (measured(Known(), {"c": Concept(edit=scratch)}, DataLoader(data, size)) for size in (7, 300))
    assert_same(one, other, "reliance", tolerance=1e-5)
    assert_same(one, other)
    assert not one.to_frame("reliance").equals(reliance(Known(), {"c": Concept(edit=scratch)}, data, seed=1))


def test_an_edit_of_text_comes_before_the_transfer_hooks():
    class Counting(Module):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.tensor([[text.count(letter) for letter in "abcdefgh"] for text in batch[0]]).float(), batch[1]

    rng = np.random.default_rng(0)
    data = DataLoader([("".join(rng.choice(list("abcdefgh"), 12)), i % 3) for i in range(90)], 16)
    concepts = {letter: Concept(edit=lambda texts, letter=letter: [text + letter for text in texts]) for letter in "ah"}
    trainer(callback := TCAVCallback(concepts, layers="net.hidden")).validate(Counting(Known()), data, verbose=False)
    assert callback.result.to_frame("reliance").query("target == 0")["verdict"].tolist() == ["relies", "ignores"]


@pytest.mark.parametrize(
    ("weights", "labels"),
    [(torch.eye(1, 8), lambda x: (x[:, 1] > 0).long()), (torch.eye(3, 8), lambda x: (x[:, 3:6] > 1).float())],
)
def test_binary_and_multi_label_tasks_use_the_sigmoid(weights, labels):
    x, model = table(400)[0], Known(weights)
    change = (model(x + torch.eye(8)[0]).sigmoid() - model(x).sigmoid())[:, 0].detach()
    own = labels(x).reshape(400, -1)[:, 0] == 1
    rows = reliance(model, {"c": Concept(edit=lambda b: b + torch.eye(8)[0])}, (x, labels(x)))
    expected = (change[own].mean() + change[~own].mean()).item() / 2
    assert rows["reliance"][1 if len(weights) == 1 else 0] == pytest.approx(expected, abs=0.01)


def test_a_regression_is_in_standard_deviations_and_a_companion_of_the_label_is_not_accused():
    x, model = table(1500)[0], Known(torch.eye(1, 8))
    y = x[:, 0] + 0.3 * x[:, 1]
    concepts = {"edit": Concept(edit=lambda b: b + torch.eye(8)[0]), "companion": Concept(column=y + x[:, 5] > 0)}
    rows = reliance(model, concepts, (x, y))
    assert rows["reliance"][0] == pytest.approx(
        ((model(x + torch.eye(8)[0]) - model(x)).mean() / model(x).std()).item(), rel=1e-3
    )
    assert rows["verdict"].tolist() == ["relies", "unclear"]


def test_labels_that_examples_carry_count_only_where_they_are_plainly_the_tasks():
    validation, (x, y, found) = TensorDataset(*biased()[:2]), biased(seed=1)
    rows = found.nonzero()[:60, 0].tolist()
    concepts = {
        "subset": Subset(TensorDataset(x, y), rows),
        "one class of the validation set": DataLoader(Subset(validation, range(0, 90, 3)), 8),
        "dummy": Subset(TensorDataset(x, 0 * y), rows),
        "tuples": [(row, 0) for row in x[rows]],
        "with negatives": Concept(Subset(TensorDataset(x, y), rows), negatives=x[:50]),
        "given": Concept(x[rows], labels=y[rows].tolist()),
    }
    frame = reliance(reader_of_marks(1), concepts, validation).query("target == 0")
    assert frame["evidence"].tolist() == ["labelled", "labelled", "examples", "examples", "examples", "labelled"]
    assert frame["reliance"].iloc[0] == frame["reliance"].iloc[-1]


def test_folders_named_after_classes_give_labels_but_an_image_folders_index_does_not():
    datasets = pytest.importorskip("torchvision.datasets")
    for seed, folder in enumerate(
        ["val/cat", "val/dog", "mark/cat", "mark/Dog", "dogs/dog", "bank/dots", "bank/lines"]
    ):
        Path(folder).mkdir(parents=True)
        for index, image in enumerate(pictures(12, seed)):
            image.save(f"{folder}/{index}.png")
    validation, dogs, bank = (datasets.ImageFolder(root, to_tensor) for root in ("val", "dogs", "bank"))
    concepts = {
        "folder": "mark",
        "dogs": dogs,
        "named": Concept("dogs/dog", labels="dog"),
        "bank": bank,
        "plain": "bank",
    }
    rows = tcav(small_cnn(), validation, concepts).to_frame("reliance").query("target == 'dog'")
    assert rows["evidence"].tolist() == ["labelled"] * 3 + ["examples"] * 2
    assert rows["reliance"].iloc[1] == rows["reliance"].iloc[2]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*biased()[:2], strict=True)


class Recoding(Module):
    def validation_step(self, batch, batch_idx):
        F.cross_entropy(self(batch[0]) * 1.0, batch[1] - 1)


def test_every_front_gives_one_table_and_logs_it():
    (x, y, _), concepts, options = biased(), every_evidence(), {"layers": ["net.1"], "draws": 5}
    concepts["labelled"] = Concept(concepts["labelled"].examples, labels=concepts["labelled"].labels + 1)
    val, tag = DataLoader(TensorDataset(x, y + 1), 128), "tcav_reliance/column/0"
    callback, best = TCAVCallback(concepts, **options), pl.callbacks.ModelCheckpoint("run", monitor=tag, save_top_k=-1)
    run = fit(callback, best, module=Recoding(), val=val)
    figures = [result.to_frame("reliance")["reliance"][3] for result in callback.history]
    assert best.best_model_score.item() == pytest.approx(min(figures))
    assert run.validate(run.lightning_module, val, verbose=False)[0][tag] == pytest.approx(figures[-1])
    for ours, theirs in zip(
        tcav_checkpoints(Recoding(), "run", val, concepts, **options), callback.history, strict=False
    ):
        assert_same(ours, theirs, "reliance")
    stream = tcav(run.lightning_module.net, DataLoader(Stream(), 50), every_evidence(), layers=["1"], draws=5)
    assert_same(stream, callback.result, "reliance")


@pytest.mark.parametrize(
    ("concept", "message"),
    [
        (lambda: Concept(edit=lambda x: x), "changes none of the validation inputs"),
        (lambda: Concept(edit=lambda x: None), "returned a NoneType"),
        (lambda: Concept(edit=lambda x: x[:, :3]), r"shape \(32, 8\) and returned.*\(32, 3\)"),
        (lambda: Concept(edit=lambda x: x.rotate(3)), "failed with AttributeError"),
        (lambda: Concept(column="ruler"), r"Its fields are batch\[0\], batch\[1\]"),
        (lambda: Concept(column=[True] * 7), "7 values, but the validation set has 120"),
        (lambda: Concept(column=0), "16 values for 2 examples"),
        (lambda: Concept(shifted(0), column=1), "both `examples` and `column`"),
        (lambda: Concept(shifted(0), labels=[0, 1]), "30 examples but 2 `labels`"),
        (lambda: Concept(shifted(0), labels=7), "highest class is 2"),
        (lambda: Concept(shifted(0), labels="cat"), "'cat', which is no class"),
        (lambda: Concept(column=1, expect="ignore"), "Did you mean 'ignores'"),
        (lambda: Concept(column=1, negatives=shifted(0)), "takes no `negatives`"),
    ],
)
def test_bad_concepts_fail_before_training(concept, message):
    with pytest.raises(TCAVError, match=message):
        fit(TCAVCallback({"c": concept()}), module=Module(nn.Sequential(*mlp())), num_sanity_val_steps=0, max_epochs=1)


def test_a_sequence_cannot_follow_a_shuffled_loader_and_ids_are_no_categories():
    with pytest.raises(TCAVError, match="shuffles.*give their key"), pytest.warns(UserWarning):  # noqa: RUF043
        fit(TCAVCallback({"c": Concept(column=[True] * 120)}), val=loader(shuffle=True))
    with pytest.raises(TCAVError, match="120 categories"):
        tcav(mlp(), table(), {"c": Concept(column=[f"{i},5" for i in range(120)])})


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_validation_set_of_one_or_two_examples_gives_no_verdict(size, outputs):
    x, y = table(size)[0], torch.ones(size, dtype=torch.long)
    named = {"edit": Concept(edit=lambda rows: rows + 1), "column": Concept(column=[True] * size), "c": table(30)[0]}
    result = tcav(mlp(outputs), (x, y), named, audit=True)
    assert set(result.to_frame()["n"]) == {size}
    assert set(result.to_frame("reliance").query("concept != 'edit'")["verdict"]) == {"unclear"}
