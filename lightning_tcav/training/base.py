"""A base for callbacks that both of Lightning's packages accept."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pytorch_lightning import Callback

if TYPE_CHECKING or not find_spec("lightning"):
    AnyTrainersCallback = Callback
else:  # The two packages are separate class trees, and each Trainer accepts only its own.
    AnyTrainersCallback = type("AnyTrainersCallback", (Callback, import_module("lightning.pytorch").Callback), {})
