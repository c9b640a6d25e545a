"""Every form that concept examples and validation data come in."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Known, assert_same, loader, mlp, shifted, table
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lightning_tcav import Concept, TCAVError, tcav
from lightning_tcav.data import sources


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


LABELS = torch.zeros(30).long()
FORMS = {
    "float64 array": lambda x: x.double().numpy(),
    "frame": lambda x: pd.DataFrame(x.numpy()),
    "list": list,
    "nested lists": lambda x: x.tolist(),
    "pairs with other labels": lambda x: [(row, "striped") for row in x],
    "columns": lambda x: (x, LABELS),
    "dataset": TensorDataset,
    "stream": Stream,
    "loader": lambda x: DataLoader(x, 7),
    "shuffled loader with labels": lambda x: DataLoader(TensorDataset(x, LABELS), 7, shuffle=True, drop_last=True),
    "stream loader": lambda x: DataLoader(Stream(x), 7),
    "sampled loader": lambda x: DataLoader(torch.cat([x, -x]), sampler=SubsetRandomSampler(range(30))),
    "loader of batches": lambda x: DataLoader(x.split(8), batch_size=None),
    "own collation": lambda x: DataLoader(x * 100, 4, collate_fn=lambda rows: torch.stack(rows) / 100),
    "requires grad": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
def test_concept_forms_give_the_tensors_result(form):
    assert_same(tcav(mlp(), table(), {"c": FORMS[form](shifted(0))}), tcav(mlp(), table(), {"c": shifted(0)}))


@pytest.mark.parametrize(
    "data",
    [
        lambda x, y: TensorDataset(x, y),
        lambda x, y: (x.double().numpy(), y.numpy()),
        lambda x, y: {"features": x, "label": y, "id": torch.arange(len(x))},
        lambda x, y: DataLoader(TensorDataset(x, y), 1, shuffle=True),
        lambda x, y: DataLoader(Stream(TensorDataset(x, y)), 50),
        lambda x, y: DataLoader(TensorDataset(x.repeat(2, 1), y.repeat(2)), 9, sampler=SubsetRandomSampler(range(120))),
        lambda x, y: list(zip(x.split(50), y.split(50), strict=True)),
        lambda x, y: zip(x.split(50), y.split(50), strict=True),
    ],
)
def test_validation_forms_give_one_result(data):
    options = {"concepts": {"c": shifted(0)}, "random": table(60, 4)[0]}
    assert_same(tcav(mlp(), data(*table()), **options), tcav(mlp(), loader(), **options))


def test_the_default_pool_is_uniform_even_if_the_data_is_sorted():
    x, y = table(3000)
    x[:, 7] = torch.linspace(-3, 3, 3000)
    for data in (TensorDataset(x, y), Stream(TensorDataset(x, y))):
        result = tcav(Known(), data, {"c": shifted(0, 300)}, layers=["hidden"])
        assert result.provenance["pool"]["count"] == 500
        assert result.cav("c", "hidden")[7].abs() < 0.12


def test_the_cap_scores_a_uniform_subset():
    x, y = table(600)
    result = tcav(mlp(), (x, y), {"c": shifted(0)}, layers=["1"], max_per_class=25, random=x, audit="examples")
    rows = torch.tensor(result.to_frame("examples")["index"].to_numpy())
    assert result.to_frame()["n"].tolist() == [25, 25, 25]
    assert 220 < rows.float().mean() < 380
    assert_same(result, tcav(mlp(), (x[rows], y[rows]), {"c": shifted(0)}, layers=["1"], random=x))


def test_an_input_that_the_concept_lacks_is_never_made_up():
    x, y = table()
    data = {"features": x, "age": torch.randn(120, 1), "label": y}
    with pytest.raises(TCAVError, match=r"lacks the fields batch\['age'\]"):
        tcav(mlp(), data, {"c": shifted(0)}, forward=lambda m, b: m(b["features"] + b["age"]))
    with pytest.raises(TCAVError, match="must return"):
        tcav(mlp(), (x, y, y), {"c": shifted(0)}, forward=lambda m, b: m(b[0]))


def test_sentences_go_through_the_validation_collate_fn():
    def collate(items):
        return torch.tensor([[text.count(c) for c in "abcdefgh"] for text, _ in items]).float(), torch.tensor(
            [y for _, y in items]
        )

    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefgh"), 20)) for _ in range(80)]
    data = DataLoader([(text, i % 3) for i, text in enumerate(texts[:60])], 16, collate_fn=collate)
    result = tcav(Known(), data, {"a": [text + "aaaaaa" for text in texts[60:]]}, layers=["hidden"], audit="examples")
    assert result.to_frame()["significant"].tolist() == [True, False, False]
    top = result.to_frame("extremes").iloc[0]
    assert top["text"] == texts[top["index"]]


@pytest.mark.parametrize(
    ("validation", "concept"),
    [
        (lambda x: (x - 0.45) / 0.22, lambda x: (x * 255).byte()),
        (lambda x: x * 255, lambda x: x),
        (lambda x: (x - 0.45) / 0.22, lambda x: x),
    ],
)
def test_a_concept_on_another_scale_is_caught(validation, concept):
    data, examples = (validation(torch.rand(20, 3, 8, 8)), torch.arange(20) % 2), concept(torch.rand(8, 3, 8, 8))
    with pytest.raises(TCAVError, match=r"'c' ranges from.*normalise"):
        tcav(small_cnn(), data, {"c": examples})
    assert len(tcav(small_cnn(), data, {"c": Concept(examples, check_scale=False)}).to_frame())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": [shifted(0)]}, "Name each one"),
        ({"concepts": {}}, "is empty"),
        ({"concepts": {"c": 3}}, "is a int"),
        ({"concepts": {"c": "nowhere"}}, "'nowhere' is not a folder"),
        ({"concepts": {"c": Concept(shifted(0), groups=[1, 2])}}, "30 examples but 2 `groups`"),
        ({"concepts": {"c": Concept(shifted(0), nuisance="d")}}, "another concept's name"),
        (
            {"concepts": {"c": Concept(shifted(0), negatives=["dots", "dost"]), "dots": shifted(1)}},
            "Did you mean 'dots'",
        ),
        ({"concepts": {"c": iter(shifted(0))}}, "only once"),
        ({"draws": 0}, "`draws` must be"),
        ({"layers": []}, "one or more"),
        ({"audit": "example"}, "Did you mean 'examples'"),
    ],
)
def test_bad_options_name_the_fix(options, message):
    with pytest.raises(TCAVError, match=message):
        tcav(mlp(), table(), **{"concepts": {"c": shifted(0)}} | options)


def test_an_endless_concept_is_refused(monkeypatch):
    monkeypatch.setattr(sources, "MAX_EXAMPLES", 100)
    with pytest.raises(TCAVError, match="more than 100 examples"):
        tcav(mlp(), table(), {"c": Stream(iter(lambda: [0.0] * 8, None))})


def small_cnn(channels=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 2))


def to_tensor(image):
    return torch.tensor(np.atleast_3d(np.array(image))).permute(2, 0, 1) / 255


def pictures(count, seed):
    return [
        Image.fromarray(array) for array in np.random.default_rng(seed).integers(0, 256, (count, 8, 8), dtype=np.uint8)
    ]


class Pictures(Dataset):
    classes = ("cat", "dog")

    def __init__(self, mode="RGB", transform=to_tensor):
        self.images, self.transform = [image.convert(mode) for image in pictures(24, 0)], transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return to_tensor(self.images[index]), index % 2


@pytest.fixture
def clean(tmp_path):
    (folder := tmp_path / "clean" / "c").mkdir(parents=True)
    for index, image in enumerate(pictures(9, 1)):
        image.convert("RGB").save(folder / f"{index}.png")
    return folder


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_messy_folder_gives_the_clean_folders_result(clean, tmp_path, mode):
    name = "a[1] é & <b>*?"
    (messy := tmp_path / "messy" / name / ".thumbnails").mkdir(parents=True)
    images = pictures(9, 1)
    images[0].save(messy / "0.png")
    messy = messy.parent
    images[0].save(messy / "0.PNG")
    images[1].convert("RGB").save(messy / "1.BMP")
    images[2].convert("P").save(messy / "2.gif")
    images[3].convert("RGBA").save(messy / "3.png")
    images[4].convert("CMYK").save(messy / "4.Tiff")
    images[5].save(messy / "5.webp", lossless=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    images[6].rotate(90).save(messy / "6.png", exif=exif)
    Image.fromarray(np.array(images[7]).astype(np.uint16) * 257).save(messy / "7.png")
    (messy / "more").mkdir()
    images[8].convert("LA").save(messy / "more" / "8.png")
    for junk in (".DS_Store", "._0.PNG", "Thumbs.db", "notes.txt", "../desktop.ini"):
        (messy / junk).write_bytes(b"junk")
    shutil.copytree(clean, messy.parent / "__MACOSX")

    model, data = small_cnn(len(mode)), Subset(Pictures(mode), range(20))
    expected = tcav(model, data, {name: [to_tensor(image.convert(mode)) for image in images]})
    assert expected.to_frame()["target"].tolist() == ["cat", "dog"]
    for concepts in ({name: clean}, {name: str(messy)}, messy.parent, {name: images}):
        assert_same(tcav(model, data, concepts), expected, tolerance=0)


def test_folder_errors_name_the_file_and_the_fix(clean):
    with pytest.raises(TCAVError, match="Pass `transform=`"):
        tcav(small_cnn(), Pictures(transform=None), {"c": clean})
    with pytest.raises(TCAVError, match="no sub-folders"):
        tcav(small_cnn(), Pictures(), clean)
    (clean / "3.png").write_bytes((clean / "3.png").read_bytes()[:60])
    with pytest.raises(TCAVError, match=r"cannot read the image.*3\.png"):
        tcav(small_cnn(), Pictures(), {"c": clean})
    (clean / "3.png").rename(clean / "phone.HEIC")
    with pytest.raises(TCAVError, match=r"phone\.HEIC.*Convert it"):
        tcav(small_cnn(), Pictures(), {"c": clean})
