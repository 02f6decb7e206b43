"""Opening a ``checkpoint_dir``, and making sure that what it holds is this run."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fitvision._estimators import digests, run_facts
from fitvision._utils.files import expanded
from fitvision._utils.messages import warn
from fitvision.checkpoint import CheckpointError, folder, journal
from fitvision.checkpoint.rotation import Checkpoints
from fitvision.engine.team import Team

if TYPE_CHECKING:
    from fitvision._estimators.trainable import Trainable


class RunRecord:
    """Where a run is saved, the facts that identify it, and any checkpoint that it resumes."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.checkpoints: Checkpoints | None = None
        self.saved: folder.Saved | None = None
        self.facts: dict[str, Any] = {}

    def open(self, estimator: Trainable, stack: ExitStack, *, warm: bool, partial: bool) -> None:
        """Lock the folder until ``stack`` closes, and read the checkpoint if asked to resume."""
        if estimator.checkpoint_dir is None:
            if estimator.resume:
                raise ValueError("resume=True needs a checkpoint_dir to resume from.")
            return
        if partial:
            warn("partial_fit writes no checkpoints. Call save(dir), and set checkpoint_dir=None.")
            return
        self.checkpoints = Checkpoints(expanded(estimator.checkpoint_dir))
        found = None
        if self.team.leads:  # which alone needs to see the folder
            stack.enter_context(journal.locked(self.checkpoints.root))
            if estimator.resume and self.checkpoints.exist():
                found = tuple(vars(self.checkpoints.latest()).values())
        if found := self.team.agree(found):
            self.saved = folder.Saved(Path(found[0]), *found[1:])
            if folder.RUN not in self.saved.states:
                raise CheckpointError(
                    f"{self.saved.folder} is a saved model, not a checkpoint. To train it further, "
                    "use load(dir, warm_start=True, resume=False).fit(X, y)."
                )
            self.facts = dict(self.saved.states[folder.RUN]["identity"])
        parameters = run_facts.of_parameters(estimator.get_params(deep=False))
        self.confirm({"estimator": estimator._saved_as, **parameters})
        self._confirm_start(estimator, warm)

    def confirm(self, facts: dict[str, Any]) -> None:
        """Note facts about this run, and refuse a checkpoint that has others."""
        if self.saved is not None:
            run_facts.check_same(self.facts, facts, self.saved.folder)
        self.facts.update(facts)

    def _confirm_start(self, estimator: Trainable, warm: bool) -> None:
        start = digests.of_weights(estimator.model_.state_dict()) if warm else None
        # A warm estimator that holds the checkpoint's own weights is that run, further on.
        if self.saved is None or (
            warm and start != digests.of_weights(self.saved.states[folder.NET])
        ):
            self.confirm({"the model that warm_start goes on from": start})
        if isinstance(estimator.model, nn.Module) and not warm:
            initial = digests.of_weights(estimator.model.state_dict())
            if self.facts.setdefault("initial weights", initial) != initial:
                warn(
                    "The checkpoint's run began from other weights than your module now has, and "
                    "goes on from its own. That is expected if the script sets no torch seed."
                )
