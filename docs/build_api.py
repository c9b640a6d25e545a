"""Writes docs/api.md from the docstrings: `python docs/build_api.py`."""

import inspect
import re
from importlib import import_module
from pathlib import Path

from lightning_tcav import plots

PUBLIC = {
    "lightning_tcav": "TCAVCallback tcav tcav_checkpoints Concept TCAVResult Finding compare write_report "
    "locate carriers discover ConceptUnlearning TCAVScore TCAVError",
    "lightning_tcav.discovery": "Discovery",
    "lightning_tcav.options": "Options",
    "lightning_tcav.comparison": "Comparison",
    "lightning_tcav.testing": "assert_no_regression assert_relies_on assert_does_not_rely_on",
    "lightning_tcav.plots": " ".join(plots.__all__),
    "lightning_tcav.plane": "plot_plane",
    "lightning_tcav.captum": "CAVClassifier",
}


def entry(name: str, value: object, level: str) -> str:
    text = re.sub(r"^(Args|Attributes|Returns|Raises):$", r"**\1**\n", inspect.cleandoc(value.__doc__), flags=re.M)
    sections = text.split("\n**")
    for index, section in enumerate(sections[1:], 1):
        section = re.sub(r"\n {8}", " ", section)
        sections[index] = re.sub(r"^ {4}", "", re.sub(r"^ {4}(\w+):", r"- `\1`:", section, flags=re.M), flags=re.M)
    call = ""
    if callable(value) and name not in ("TCAVError", "TCAVResult", "Finding", "Comparison", "Discovery"):
        parameters = inspect.signature(value).parameters.values()
        bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
        call = f"`{name}{inspect.Signature(bare)}`\n\n"
    return f"{level} {name}\n\n{call}" + "\n**".join(sections).replace("```python", "```py")


def render() -> str:
    parts = ["# API reference\n\nBuilt from the docstrings by `python docs/build_api.py`."]
    for module, names in PUBLIC.items():
        parts.append(f"## {module}")
        for name in names.split():
            value = getattr(import_module(module), name)
            parts.append(entry(name, value, "###"))
            for key, member in vars(value).items() if inspect.isclass(value) else ():
                member = getattr(member, "__func__", member)
                if key[0] != "_" and isinstance(member, property | type(render)) and member.__doc__:
                    parts.append(entry(f"{name}.{key}", member, "####"))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render(), encoding="utf-8")
