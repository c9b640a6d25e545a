"""Filling a template and writing it as one file. Users' text is escaped, and only our own script may run."""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from lightning_tcav.reporting import canvas
from lightning_tcav.results import storage


def write(path: storage.FilePath, template: str, parts: Mapping[str, object]) -> None:
    environment = Environment(loader=PackageLoader(__package__), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters["from_json"] = json.loads
    script = files(__package__).joinpath("templates/tables.js").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = environment.get_template(template).render(script=script, script_digest=digest, **parts)
    storage.write_atomically(path, text.encode())


def embedded(figure: Figure) -> str:
    """The source of an image, in which nothing can run."""
    return f"data:image/svg+xml;base64,{base64.b64encode(canvas.svg(figure)).decode()}"
