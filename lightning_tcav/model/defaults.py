"""Choosing layers when the user names none. The choice depends on the architecture, never on the weights."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import combinations

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from lightning_tcav.compat.torch import plain_name
from lightning_tcav.data.fields import Batch, FieldPath
from lightning_tcav.errors import TCAVError
from lightning_tcav.model.hooks import Site, Value, data_of, hooked, torchscript_error
from lightning_tcav.model.isolation import CloneInferenceTensors
from lightning_tcav.model.lineage import StepRecorder
from lightning_tcav.model.pooling import Layer
from lightning_tcav.model.probe import Probe, Trace

_LINEAR_STEPS = re.compile(
    r"(Add|Addmm|Mm|Bmm|Mv|Linear|Convolution|Mul|Div|Sub|Neg|Mean|Sum|(Adaptive)?AvgPool\dD|\w*BatchNorm\w*|"
    r"(Unsafe)?View|Reshape\w*|T|Transpose|Permute|Expand|Squeeze|Unsqueeze|Select|Slice|Index|IndexSelect|Gather|"
    r"Cat|Stack|Unbind|Split\w*|Clone|ToCopy|Alias|AsStrided|MaskedFill|RegisterPostBackwardFunction)Backward\d?"
)
Fields = frozenset[FieldPath]
_PASS_THROUGH = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.Flatten, nn.Identity)


def blocks(model: nn.Module, upstream: Collection[str]) -> list[Site]:
    """The model cut into its top-level parts, opening up lists and any part that is most of the model.

    Args:
        upstream: The layers that the output depends on, if known. Other parts, such as another task's tower, do
            not count towards the model's size.
    """
    sites = _cut(model, _weighted(model))
    used = {module for name, module in model.named_modules(remove_duplicate=False) if plain_name(name) in upstream}
    unused = {site.module for site in sites if used.isdisjoint(site.module.modules())}
    return _cut(model, _weighted(model) - sum(map(_weighted, unused))) if used else sites


def _cut(model: nn.Module, total: int) -> list[Site]:
    def cut(module: nn.Module, prefix: str) -> Iterator[Site]:
        for name, child in module.named_children():
            if isinstance(child, torch.jit.ScriptModule):
                continue
            share = _weighted(child) / max(total, 1)
            is_block = isinstance(module, nn.ModuleList) or isinstance(child, nn.MultiheadAttention)
            is_bulk = share > 0.5 or (share == 0.5 and isinstance(child, nn.Sequential))
            is_list = type(child).forward is nn.Module.forward
            if is_list or (is_bulk and not is_block and _has_parts(child)):
                yield from cut(child, f"{prefix}{name}.")
            elif not isinstance(child, _PASS_THROUGH):
                yield Site(plain_name(prefix + name), child)
                if isinstance(child, nn.RNNBase):  # Heads read the last state as often as the sequence.
                    yield Site(plain_name(prefix + name) + ":1", child, 1)

    return list(cut(model, ""))


def with_each_call(sites: Sequence[Site], *passes: Mapping[str, list[Value]]) -> list[Site]:
    """A block that shares its weights over several steps, as in ALBERT, is as many layers."""
    calls = []
    for site in sites:
        counts = {len(seen.get(site.name, ())) for seen in passes}
        if len(counts) == 1 and (count := counts.pop()) > 1 and _is_block(site.module) and not site.position:
            calls += [Site(f"{site.name}#{call}", site.module, call=call) for call in range(count)]
        else:
            calls.append(site)
    return calls


def choose(
    model: nn.Module, probe: Probe, batch: Batch, layers: Mapping[str, Layer], undesirable: Collection[str]
) -> list[Site]:
    """Up to three of `layers`, which are in the order that they run, and one more for each input branch left out."""
    sites = [layer.site for layer in layers.values()]
    with probe.trace(batch, sites) as trace:
        is_bent = _reached(_scored_node(probe, trace), trace.offsets)
        usable = {name for name in is_bent if is_bent[name]} - _repeats(layers, trace)
    usable = usable - set(undesirable) or usable
    chosen = _spread_over_depth(sites, usable)
    if not chosen:
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise torchscript_error()
        # As in an LSTM with a linear head. That layer has no score, but it has an effect, and reliance needs neither.
        chosen = [site for site in sites if site.name in is_bent and _weighted(site.module)][-2:-1]
    if not chosen:
        raise TCAVError(
            "Found no hidden layer that the output's gradient reaches, so there is no default. "
            "Name some with `layers=[...]` or, if the model is quantised, score it before quantisation."
        )
    if len(probe.layout.inputs) > 1:
        chosen += _other_branches(_inputs_read(model, probe, batch, [s for s in sites if s.name in usable]), chosen)
    return [site for site in sites if site in chosen]


def _repeats(layers: Mapping[str, Layer], trace: Trace) -> set[str]:
    """The layers that only hand on an earlier one's values: another name for it, or a reshaping with no weights."""
    found = set()
    for earlier, later in combinations(layers.values(), 2):
        own, shared = set(later.site.module.parameters()), set(earlier.site.module.parameters())
        # With weights of its own, a layer may equal the one before by chance, as a residual block does at first.
        a, b = (data_of(trace.values[layer.site.name]) for layer in (earlier, later))
        may_repeat = a.numel() == b.numel() and (shared & own or (not own and not _may_bend(later.site.module)))
        if may_repeat and earlier.site.call is None and torch.equal(a.flatten().cpu(), b.flatten().cpu()):
            found.add(later.site.name)
    return found


def _may_bend(module: nn.Module) -> bool:
    return any(type(part).__module__ == nn.ReLU.__module__ for part in module.modules())


def _inputs_read(model: nn.Module, probe: Probe, batch: Batch, sites: Sequence[Site]) -> dict[Site, Fields]:
    records: list[StepRecorder] = []
    found: dict[str, Fields] = {}

    def watch(own: Batch) -> AbstractContextManager[object]:
        records.append(StepRecorder(model, own))
        return records[0].recording()

    probe.reset()
    note = lambda name, value: found.update({name: records[0].origin(data_of(value)).fields})  # noqa: E731
    with hooked(sites, note), CloneInferenceTensors():
        probe.call(batch, watch)
    return {site: found[site.name] for site in sites if found.get(site.name)}


def _other_branches(reads: Mapping[Site, Fields], chosen: Sequence[Site]) -> list[Site]:
    """The last layer of each branch that has none of `chosen`. A branch reads inputs that no other does."""
    branches = {fields for fields in reads.values() if not any(other < fields for other in reads.values())}
    extra = []
    for branch in branches:
        others = frozenset().union(*(branches - {branch})) - branch
        own = [site for site, fields in reads.items() if fields >= branch and not fields & others]
        if not set(own) & set(chosen):
            extra.append(own[-1])
    return extra


def _scored_node(probe: Probe, trace: Trace) -> Node | None:
    """Of a segmentation's outputs, only the first block is differentiated for the scores."""
    node = trace.outputs.grad_fn
    while node and probe.reader.reading.segmentation:
        joins_the_blocks, node = type(node).__name__.startswith("Cat"), node.next_functions[0][0]
        if joins_the_blocks:
            break
    return node


def _reached(output: Node | None, offsets: dict[str, Tensor]) -> dict[str, bool]:
    """The layers that the gradient reaches, and whether by a non-linear step. Without one, all gradients are equal."""
    names = {id(offset): name for name, offset in offsets.items()}
    found: dict[str, bool] = {}
    seen, stack = set(), [(output, False)]
    while stack:
        node, bent = state = stack.pop()
        if node is None or state in seen:
            continue
        seen.add(state)
        if name := names.get(id(getattr(node, "variable", None))):
            found[name] = bent or found.get(name, False)
        bent = bent or not _LINEAR_STEPS.fullmatch(type(node).__name__)
        stack.extend((earlier, bent) for earlier, _ in node.next_functions)
    return found


def _spread_over_depth(sites: Sequence[Site], usable: set[str]) -> list[Site]:
    """Up to three of the usable `sites`, which are given in the order that they run."""
    chosen = [site for site in sites if site.name in usable and _is_block(site.module)]
    if len(chosen) < 2:
        # Each weighted layer opens a stage. Take the stage's end, after its activation and pooling.
        ends, stage = {}, 0
        for site in sites:
            stage += _weighted(site.module) > 0
            if stage and site.name in usable:
                ends[stage] = site
        chosen = list(ends.values())
    if len(chosen) <= 3:
        return chosen
    # The quartiles of all but the first, which is usually a stem or an embedding.
    return [chosen[len(chosen) * quarter // 4] for quarter in (1, 2, 3)]


def _has_weights(module: nn.Module) -> bool:
    """Whether the module itself holds a matrix or kernel, as opposed to only a norm's scale."""
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _is_block(module: nn.Module) -> bool:
    return _has_parts(module) and _weighted(module) > 0


def _has_parts(module: nn.Module) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())


def _weighted(module: nn.Module) -> int:
    return sum(map(_has_weights, module.modules()))
