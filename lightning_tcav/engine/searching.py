"""Looking for a measured concept in new inputs: where it is in each, and how much of it each has."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lightning_tcav.data.fields import Batch, node_at
from lightning_tcav.data.paths import path_in_dataset, paths_in_batch
from lightning_tcav.devices import to_device
from lightning_tcav.engine.detectors import concept_maps
from lightning_tcav.engine.options import NO_CONCEPTS, Options
from lightning_tcav.engine.plan import labels_of
from lightning_tcav.engine.scanning import Scan
from lightning_tcav.errors import TCAVError, suggest
from lightning_tcav.model.readers import Adapter
from lightning_tcav.results.detectors import Detector
from lightning_tcav.results.result import TCAVResult


def detectors_of(result: TCAVResult, concept: str) -> dict[str, Detector]:
    """By layer."""
    if result.missing:
        raise TCAVError(repr(result))
    if concept not in (known := result.provenance["concepts"]):
        raise TCAVError(f"The result has no concept {concept!r}. {suggest(concept, known)}")
    if not result.detectors:
        raise TCAVError(
            "This result cannot find concepts in new inputs. Only a fresh result, or the latest of a history, can; "
            "store one with `save_cavs` as well as `save`, and pass that file to `load(path, cavs=...)`."
        )
    found = {layer: detector for (name, layer), detector in result.detectors.items() if name == concept}
    if not found:
        raise TCAVError(
            f"No layer has a direction for {concept!r}; its `status` in `to_frame()` says why. "
            "For a concept with a nuisance, use its plain name."
        )
    return found


def options_like(result: TCAVResult, layers: Sequence[str], forward: Adapter | None) -> Options:
    """Those that call the model as it was called for `result`."""
    call, used = result.provenance["call"], result.provenance["output"]["forward"]
    if used and forward is None:
        raise TCAVError(f"The result was measured with forward={used}. Pass the same `forward=` here.")
    head = None if forward else call["head"]
    return Options(concepts=NO_CONCEPTS, layers=layers, pooling=call["pooling"], head=head, forward=forward)


def find_maps(scan: Scan, detectors: Mapping[str, Detector]) -> Tensor:
    _check_fits(scan, detectors)

    def compute(batch: Batch) -> Tensor:
        positions = scan.probe.positions(scan.plan.runtime.place(batch))
        return concept_maps(positions, detectors, node_at(batch, scan.plan.layout.main))

    parts = [maps[:size] for batch, _ in scan.chunks for maps, size in scan.map(batch, compute)]
    whole, start = torch.zeros(sum(map(len, parts)), *np.max([part.shape[1:] for part in parts], axis=0)), 0
    for part in parts:  # Batches may be padded to different lengths.
        whole[(slice(start, start := start + len(part)), *map(slice, part.shape[1:]))] = part
    return whole


def find_carriers(scan: Scan, detectors: Mapping[str, Detector]) -> pd.DataFrame:
    _check_fits(scan, detectors)
    plan, device = scan.plan, scan.plan.runtime.device
    weights = to_device(np.concatenate([detector.weights for detector in detectors.values()]), device)
    offset, gap = (sum(float(getattr(detector, part)) for detector in detectors.values()) for part in ("offset", "gap"))

    def compute(batch: Batch) -> tuple[Tensor, Tensor]:
        placed = plan.runtime.place(batch)
        summaries = torch.cat(list(scan.probe.summaries(placed)[0].values()), dim=1)
        return (summaries.float() @ weights - offset) / gap, labels_of(scan.probe, placed)

    strengths, labels, paths = [], [], []
    for batch, ids in scan.chunks:
        for (values, classes), size in scan.map(batch, compute):
            strengths.append(values[:size].cpu().numpy())
            labels += _plain_labels(scan, classes[:size])
        paths += paths_in_batch(batch, len(ids))
    indices = scan.indices(len(labels))
    if scan.order is not None and not any(paths):
        paths = [path_in_dataset(getattr(scan.loader, "dataset", None), index) for index in indices.tolist()]
    frame = pd.DataFrame({"index": indices, "strength": np.concatenate(strengths), "label": labels})
    frame = frame.assign(path=paths) if any(paths) else frame
    return frame.sort_values("strength", ascending=False, kind="stable", ignore_index=True).rename_axis("rank")


def _plain_labels(scan: Scan, labels: Tensor) -> list[object]:
    task = scan.plan.task
    if not scan.has_labels or not labels.shape[1]:
        return [None] * len(labels)
    if task.has_one_class_each:
        return list(task.class_of(labels).tolist())
    if task.kind == "multilabel":
        return [np.flatnonzero(row > 0.5).tolist() for row in labels.numpy()]
    return list(labels.squeeze(1).tolist())


def _check_fits(scan: Scan, detectors: Mapping[str, Detector]) -> None:
    for layer, detector in detectors.items():
        if scan.plan.spec.shapes[layer].summary_width != len(detector.weights):
            raise TCAVError(
                f"The layer {layer!r} has other channels than the result's. Pass the model that it measured."
            )
