"""What goes into a fit, and what comes out of it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Generic

from numpy.typing import ArrayLike
from torch import nn
from torch.optim.optimizer import StateDict
from typing_extensions import TypeVar

from fitvision._data.images.spec import InputSpec
from fitvision._engine.loop import Row
from fitvision._inference.inputs import COLUMNS, InputFormat
from fitvision._parameters import Settings
from fitvision._tasks.base import BaseTask, Task
from fitvision._tasks.recipes import Recipe
from fitvision._utils.modules import copied
from fitvision.structures.arguments import Inputs, Targets

AnyTask = TypeVar("AnyTask", bound=BaseTask[Any])
# With the default, a bare ``Fitted`` or ``Estimator`` is one of any task.
Task_co = TypeVar("Task_co", bound=BaseTask[Any], default=BaseTask[Any], covariant=True)
# An estimator's fitted attributes, as pickles and saved folders have them too. Beside the public
# ones there are "_details", a dict of the others, and "_optimizer_state". Only this module knows.
Attributes = Mapping[str, Any]


@dataclass(frozen=True)
class Header:
    """What a saved folder and an error message say of the estimator."""

    saved_as: str
    owner: str  # the name of its class, which may be a user's subclass
    parameters: Mapping[str, object]
    free: Collection[str]  # the parameters that may change when a run resumes
    attributes: Attributes = field(default_factory=dict)  # to save beside the fitted record's


@dataclass(frozen=True)
class FitData:
    """The arguments of ``fit`` or ``partial_fit``, as the user gave them."""

    X: Inputs
    y: Targets | None
    sample_weight: ArrayLike | None = None
    X_val: Inputs | None = None
    y_val: Targets | None = None
    classes: Targets | None = None
    partial: bool = False


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """How a network was trained, and what is needed to go on."""

    recipe: Recipe
    freeze: int
    history: list[Row]
    best_epoch: int | None
    best_score: float | None
    optimizer_class: str | None
    optimized: list[str]  # the parameters' names, in the order of the optimizer's state
    optimizer_state: StateDict | None


@dataclass(frozen=True, kw_only=True)
class Fitted(Generic[Task_co]):
    """All that a fit learns. An estimator adopts it as its :meth:`attributes`."""

    task: Task_co
    model: nn.Module
    inputs: InputFormat
    seed: int = 0
    pretrained: bool = False
    device: str = "cpu"
    precision: str = "float32"
    training: TrainingRecord | None = None

    def attributes(self) -> dict[str, object]:
        spec, state = self.inputs.spec, self.task.state()
        details = {
            **{name: value for name, value in state.items() if not name.endswith("_")},
            **{"input": spec.to_dict(), "grey": self.inputs.grey},
            "n_outputs": self.task.n_outputs,
        }
        public = {name: getattr(self, name) for name in ("model", *_SCALARS)}
        public.update(input_shape=spec.shape, image_size=spec.size if spec.is_image else None)
        if run := self.training:
            details["optimizer"] = {"kind": run.optimizer_class, "parameters": run.optimized}
            public.update(vars(run.recipe), n_iter=len(run.history))
            public.update({name: getattr(run, name) for name in _OF_TRAINING})
        return {
            **self.inputs.columns,
            **{name: value for name, value in state.items() if name.endswith("_")},
            **{f"{name}_": value for name, value in public.items()},
            "_details": details,
            "_optimizer_state": run and run.optimizer_state,
        }

    @staticmethod
    def from_attributes(task: AnyTask, attributes: Attributes) -> Fitted[AnyTask]:
        details, training = attributes["_details"], None
        if "history_" in attributes:
            optimizer = details.get("optimizer", {})
            saved = (f.name for f in fields(Recipe) if f"{f.name}_" in attributes)
            training = TrainingRecord(
                recipe=Recipe(**{name: attributes[f"{name}_"] for name in saved}),
                optimizer_class=optimizer.get("kind"),
                optimized=optimizer.get("parameters", []),
                optimizer_state=attributes["_optimizer_state"],
                **{name: attributes[f"{name}_"] for name in _OF_TRAINING},
            )
        return Fitted(
            task=task.with_parameters_of(task, task_state(attributes)),
            model=attributes["model_"],
            inputs=inputs_of(attributes),
            training=training,
            **{name: attributes[f"{name}_"] for name in _SCALARS if f"{name}_" in attributes},
        )

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "model": on_cpu(self.model)}


Trained = Fitted[Task[nn.Module]]
_SCALARS = ("seed", "pretrained", "device", "precision")
_OF_TRAINING = ("freeze", "history", "best_epoch", "best_score")


@dataclass(frozen=True)
class Job:
    """One call of ``fit``. ``start`` is a fitted model to go on from, which is left unchanged."""

    task: Task[nn.Module]
    data: FitData
    settings: Settings
    header: Header
    start: Trained | None = None


def is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def task_state(attributes: Attributes) -> Attributes:
    """Give a mapping that has a task's learned fields."""
    return {**attributes["_details"], **attributes}


def inputs_of(attributes: Attributes) -> InputFormat:
    details = attributes["_details"]
    columns = {name: attributes[name] for name in COLUMNS if name in attributes}
    return InputFormat(InputSpec(**details["input"]), details["grey"], columns)


def on_cpu(model: nn.Module) -> nn.Module:
    """Give the model as it should be pickled, to open on a machine without this one's GPU."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return model if all(tensor.is_cpu for tensor in tensors) else copied(model).cpu()
