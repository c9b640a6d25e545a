"""A callback that trains a model not to rely on concepts."""

from collections.abc import Mapping
from typing import cast

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_tcav.data.columns import names_a_field
from lightning_tcav.data.concept import Concepts, named_concepts
from lightning_tcav.errors import TCAVError
from lightning_tcav.training.base import AnyTrainersCallback
from lightning_tcav.training.trainer import callbacks_of
from lightning_tcav.training.unlearning.offsets import ColumnOffsets
from lightning_tcav.training.unlearning.session import UnlearningSession

STATE_VERSION = 1


class ConceptUnlearning(AnyTrainersCallback):
    """Trains concepts out of a model, with no change to its `training_step` or its optimiser.

    ```python
    unlearning = ConceptUnlearning({"ruler": Concept(column="has_ruler"), "stamp": Concept(edit=add_stamp)})
    Trainer(callbacks=[unlearning]).fit(module, train_loader)
    ```

    Unlike `TCAVCallback`, it changes the run. The model that comes out is an ordinary one.

    Args:
        concepts: By name, each with an `edit`, or a `column` that is in the training batches.
        head: For a step with several losses, the module whose output should ignore the concepts. See `Options`.
    """

    def __init__(self, concepts: Concepts, *, head: str | None = None) -> None:
        self.concepts, self.head = named_concepts(concepts), head
        for name, concept in self.concepts.items():
            if concept.examples is not None:
                raise TCAVError(
                    f"Concept {name!r} is given by examples, but unlearning needs an `edit` or a `column`. "
                    "`carriers` can make a column from examples."
                )
            if concept.column is not None and not names_a_field(concept.column):
                raise TCAVError(
                    f"The `column` of {name!r} is a sequence, which cannot be matched with shuffled training batches. "
                    "Put the values into the dataset's items, and give their key or position."
                )
            if concept.expect == "relies":
                raise TCAVError(f"Concept {name!r} has expect='relies'. Leave it out of the concepts to unlearn.")
        self._offsets: dict[str, ColumnOffsets] = {}
        self._session: UnlearningSession | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(isinstance(callback, ConceptUnlearning) for callback in callbacks_of(trainer)) > 1:
            raise TCAVError("There are several ConceptUnlearning callbacks. Give all the concepts to one.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._session = UnlearningSession(trainer, self.concepts, self.head, self._offsets)

    def on_train_batch_start(self, *_: object, **__: object) -> None:
        if self._session:
            self._session.start_batch()

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        if self._session:
            self._session.end_batch()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        session, self._session = self._session, None
        if session:
            session.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, object]:
        columns = {
            name: {key: part.clone() for key, part in vars(state).items()} for name, state in self._offsets.items()
        }
        return {"version": STATE_VERSION, "columns": columns}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        if state_dict["version"] != STATE_VERSION:
            raise TCAVError("The checkpoint's ConceptUnlearning state is from a later release. Upgrade lightning-tcav.")
        for name, parts in cast(Mapping[str, Mapping[str, Tensor]], state_dict["columns"]).items():
            if name in self.concepts:
                self._offsets[name] = ColumnOffsets(**{key: part.cpu().clone() for key, part in parts.items()})

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_session": None}
