"""Choosing layers when the user names none. The choice depends on the architecture, never on the weights."""

import re
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from lightning_tcav.compat.torch import plain_name
from lightning_tcav.model.hooks import Site

_LINEAR_STEPS = re.compile(
    r"(Add|Addmm|Mm|Bmm|Mv|Linear|Convolution|Mul|Div|Sub|Neg|Mean|Sum|(Adaptive)?AvgPool\dD|\w*BatchNorm\w*|"
    r"(Unsafe)?View|Reshape\w*|T|Transpose|Permute|Expand|Squeeze|Unsqueeze|Select|Slice|Index|IndexSelect|Gather|"
    r"Cat|Stack|Unbind|Split\w*|Clone|ToCopy|Alias|AsStrided|MaskedFill|RegisterPostBackwardFunction)Backward\d?"
)
_PASS_THROUGH = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.Flatten, nn.Identity)


def blocks(model: nn.Module) -> list[Site]:
    """The model cut into its top-level parts, opening up lists and any part that is most of the model."""
    total = _weighted(model)

    def cut(module: nn.Module, prefix: str) -> Iterator[Site]:
        for name, child in module.named_children():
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


def behind_a_bend(outputs: Tensor, offsets: dict[str, Tensor]) -> set[str]:
    """The layers with a non-linear step between them and the output. Elsewhere all gradients are equal."""
    names = {id(offset): name for name, offset in offsets.items()}
    found, seen, stack = set(), set(), [(outputs.grad_fn, False)]
    while stack:
        node, bent = state = stack.pop()
        if node is None or state in seen:
            continue
        seen.add(state)
        if bent and id(getattr(node, "variable", None)) in names:
            found.add(names[id(node.variable)])  # type: ignore[attr-defined]
        bent = bent or not _LINEAR_STEPS.fullmatch(type(node).__name__)
        stack.extend((earlier, bent) for earlier, _ in node.next_functions)
    return found


def spread_over_depth(sites: Sequence[Site], usable: set[str]) -> list[Site]:
    """Up to three of the usable `sites`, which are given in the order that they run."""
    chosen = [site for site in sites if site.name in usable and _has_parts(site.module) and _weighted(site.module)]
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


def has_weights(module: nn.Module) -> bool:
    """Whether the module itself holds a matrix or kernel, as opposed to only a norm's scale."""
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _has_parts(module: nn.Module) -> bool:
    return any(name != "parametrizations" for name, _ in module.named_children())


def _weighted(module: nn.Module) -> int:
    return sum(map(has_weights, module.modules()))
