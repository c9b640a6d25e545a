"""Building one object from its `class_path` and `init_args`, with errors that name the setting at fault."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pkgutil import resolve_name

from jsonargparse import ArgumentParser, Namespace

from lightning_tcav.errors import TCAVError

Settings = Mapping[str, object]


def section(name: str, value: object) -> Settings:
    """`value` as a mapping. An empty one has no settings."""
    if value is not None and not isinstance(value, Mapping):
        raise TCAVError(f"`{name}` in the config is {value!r}. It must hold `key: value` settings, indented below it.")
    return value or {}


def build(name: str, value: object, class_path: str | None = None, *, check_parts: bool = False) -> object:
    """The object that the config describes under `name`.

    Args:
        class_path: For a config that names no class.
        check_parts: Check each object inside on its own. Where any type is allowed, as for a concept, jsonargparse
            passes a faulty one on as a dict.
    """
    settings = section(name, {"class_path": value} if isinstance(value, str) else value)
    if "class_path" not in settings and "init_args" not in settings:
        if class_path is None:
            raise TCAVError(f"The config does not say which class `{name}` is. Pass --{name} package.module.Class.")
        settings = {"init_args": settings}
    settings = {**settings, "class_path": settings.get("class_path") or class_path}
    for where, part in _objects(name, settings):
        _check_filled(where, part)
        if check_parts:
            _check_lists(where, part)
            _parse(where, part)
    parser, parsed = _parse(name, settings)
    with _naming(name):
        return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed)["object"]


def _objects(name: str, value: object) -> Iterator[tuple[str, Settings]]:
    """Every description of an object in `value`, the innermost first."""
    entries = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    for key, entry in entries:
        yield from _objects(name if key == "init_args" else f"{name}.{key}", entry)
    if isinstance(value, Mapping) and ("class_path" in value or "init_args" in value):
        yield name, value


def _check_filled(name: str, settings: Settings) -> None:
    """jsonargparse lets an empty value through as `None`, whatever the argument's type."""
    if not settings.get("class_path"):
        raise TCAVError(f"`{name}` in the config has no `class_path`. Give it one, as package.module.Class.")
    arguments = section(f"{name}.init_args", settings.get("init_args", {}))
    if "init_args" in settings and settings["init_args"] is None:
        raise TCAVError(f"`{name}.init_args` in the config is empty. Indent its settings below it, or remove it.")
    parameters: Mapping[str, inspect.Parameter] = {}
    with suppress(ValueError):  # jsonargparse also knows classes by short names, and reports those that it does not.
        parameters = inspect.signature(_class(name, settings)).parameters
    for key, parameter in parameters.items():
        takes_none = parameter.default is None or re.search("None|Optional|Any|object|empty", str(parameter.annotation))
        if key in arguments and arguments[key] is None and not takes_none:
            raise TCAVError(f"`{name}.{key}` in the config is empty. Give it a value.")


def _check_lists(name: str, settings: Settings) -> None:
    for key, value in section(name, settings.get("init_args")).items():
        if isinstance(value, list) and value and all(entry is None for entry in value):
            raise TCAVError(f"`{name}.{key}` in the config lists only empty entries. Fill them in, or remove it.")


def _parse(name: str, settings: Settings) -> tuple[ArgumentParser, Namespace]:
    parser, kind = ArgumentParser(exit_on_error=False), _class(name, settings)
    with _naming(name):
        parser.add_argument("--object", type=kind)
        return parser, parser.parse_object({"object": settings})


def _class(name: str, settings: Settings) -> type:
    path, fix = settings["class_path"], "Give it as package.module.Class."
    try:
        found = resolve_name(str(path))
    except (ImportError, AttributeError, ValueError) as error:
        raise TCAVError(f"Cannot import {path!r}, the `class_path` of `{name}` ({error}). {fix}") from error
    if not isinstance(found, type):
        raise TCAVError(f"The `class_path` of `{name}`, {path!r}, is not a class. {fix}")
    return found


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's constructors may raise anything.
        raise TCAVError(f"Cannot build `{name}` from the config. Check its settings: {error}") from error
