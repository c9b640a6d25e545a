"""Choosing among the sets of weights in a checkpoint, and checking the choice against the model."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from lightning_tcav.compat.torch import plain_name
from lightning_tcav.errors import TCAVError, suggest

State = dict[str, object]
_MAIN = "state_dict"
_MAX_DEPTH = 5  # Reaches into a callback's or an optimizer's state.
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])|(?<![A-Z])(EMA|Ema(?![a-z])|SWA)|shadow_params")
_OPTION = "weights=... (--weights on the command line)"


def choose_weights(content: Mapping[str, object], model: nn.Module, choice: str | None, source: str) -> State:
    """The weights to score, under `model`'s own names.

    Args:
        content: What the file holds.
        choice: Where they are, with `/` between nested keys. Needed if the file holds sets that differ.
        source: The file, for messages.
    """
    stored = content.get(_MAIN, content)
    main = _plain(stored) if isinstance(stored, Mapping) else {}
    places = dict(_places(content if _MAIN in content else {_MAIN: content}))
    if _MAIN not in content:  # Its entries are beside the main set, not in it.
        places = {place.removeprefix(f"{_MAIN}/"): value for place, value in places.items()}
    sets = {name: state for place, value in places.items() for name, state in _sets_in(place, value, model)}
    if choice is None:
        # Lightning's `WeightAveraging` stores the average, which is what it validates, as the main set.
        settled = {_MAIN, "current_model_state"} if "averaging_state" in content else {_MAIN}
        rivals = [name for name, state in sets.items() if name not in settled and not _agrees(state, main)]
        rivals += _unreadable_averages(places, sets, model)
        if rivals and _MAIN in sets:
            raise TCAVError(
                f"{source} holds other weights beside {_MAIN!r}, such as an average (EMA), in {rivals[0]!r}. "
                f"Say which to score with {_OPTION}. {suggest('', sets)}"
            )
    elif choice not in sets and choice != _MAIN:
        fix = suggest(choice, sets) if sets else "Pass the module that saved it."
        raise TCAVError(f"{source} has no weights for this model in {choice!r}. {fix}")
    state = sets.get(choice or _MAIN, main)
    # An average of the parameters alone runs with the model's ordinary buffers.
    buffers = {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    state = {name: value for name, value in main.items() if name in buffers} | state
    wanted = model.state_dict()
    if problems := _misfits(state, _plain(wanted)):
        others = [name for name in sets if name != (choice or _MAIN)]
        fix = f", or pick a part with {_OPTION}. {suggest('', others)}" if others else "."
        raise TCAVError(
            f"{source} does not fit the model: {'; '.join(problems[:4])}. Pass the module that saved it{fix}"
        )
    return {name: state[plain_name(name)] for name in wanted}


def _plain(state: Mapping[str, object]) -> State:
    return {plain_name(str(name)): value for name, value in state.items()}


def _places(container: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    """Every mapping and list inside `container`, by its path."""
    entries = container.items() if isinstance(container, Mapping) else enumerate(container)  # type: ignore[arg-type]
    for key, value in entries:
        if isinstance(value, Mapping | list | tuple):
            yield "/".join(inner := (*path, str(key))), value
            if len(inner) < _MAX_DEPTH:
                yield from _places(value, inner)


def _sets_in(place: str, value: object, model: nn.Module) -> Iterator[tuple[str, State]]:
    """The sets that have all of `model`'s parameters: by name, by name after a prefix, or as a list in order."""
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    if isinstance(value, list | tuple):
        if value and len(value) == len(parameters) and all(isinstance(entry, Tensor) for entry in value):
            listed = dict(zip(parameters, value, strict=True))
            if not _misfits(listed, parameters):
                yield place, listed
    elif isinstance(value, Mapping) and parameters:
        state, first = _plain(value), next(iter(parameters))
        prefixes = [name.removesuffix(first) for name in state if f".{name}".endswith(f".{first}")]
        prefixes = [lead for lead in prefixes if all(isinstance(state.get(lead + name), Tensor) for name in parameters)]
        own = _plain(model.state_dict()) if prefixes else {}
        prefixes = [lead for lead in prefixes if not (lead and lead + first in own)]
        copies = tuple(f"{lead.partition('.')[0]}." for lead in prefixes if lead)
        for lead in prefixes:
            if lead:
                part = {name.removeprefix(lead): entry for name, entry in state.items() if name.startswith(lead)}
                yield f"{place}/{lead[:-1]}", part
            else:
                yield (
                    place,
                    {name: entry for name, entry in state.items() if name in own or not name.startswith(copies)},
                )


def _unreadable_averages(places: Mapping[str, object], sets: Mapping[str, State], model: nn.Module) -> list[str]:
    """Places whose name says that they hold an average, in a form that cannot be matched to the model."""

    def holds_tensors(value: object) -> bool:
        entries = value.values() if isinstance(value, Mapping) else value
        return any(isinstance(entry, Tensor) and entry.ndim for entry in entries)  # type: ignore[attr-defined]

    own = model.state_dict()
    return [
        place
        for place, value in places.items()
        if _AVERAGE.search(place)
        and holds_tensors(value)
        and place.removeprefix(f"{_MAIN}/").partition("/")[0] not in own
        and not any(f"{name}/".startswith(f"{place}/") for name in sets)
    ]


def _agrees(state: State, main: State) -> bool:
    return all(
        isinstance(other := main.get(name), Tensor) and torch.equal(value, other)
        for name, value in state.items()
        if isinstance(value, Tensor)
    )


def _misfits(state: Mapping[str, object], wanted: Mapping[str, object]) -> list[str]:
    problems = [f"it lacks {name!r}" for name in wanted if name not in state][:2]
    problems += [f"the model lacks {name!r}" for name in state if name not in wanted][:2]
    return problems or [
        f"{name!r} has another shape"
        for name, own in wanted.items()
        if isinstance(own, Tensor)
        and not nn.parameter.is_lazy(own)
        and getattr(state[name], "shape", None) != own.shape
    ]
