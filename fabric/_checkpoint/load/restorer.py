"""The one interface through which a load changes anything, and the order in which its methods are called."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from fabric._comm.communicator import Communicator
from fabric._core.process.callsite import warn
from fabric._setup import postponed_draws
from fabric.errors import CheckpointError, FabricError


class Restorer(ABC):
    """The load of one part of a state."""

    is_undoable = False
    """Whether `apply` keeps a backup for `undo`. It must, if it runs code that `check` cannot vouch for."""

    @abstractmethod
    def check(self) -> None:
        """Read the saved values into CPU memory, and raise if they do not fit. Reads and changes no live value."""

    @abstractmethod
    def apply(self) -> None:
        """Change the live object."""

    def undo(self) -> None:
        """Put back what an undoable `apply` has changed, even if that failed half-way."""


def check_all(restorers: Sequence[Restorer], comm: Communicator) -> None:
    """Check each restorer. If one does not fit on any rank, all ranks raise."""
    with postponed_draws.suspended():
        comm.run_or_raise_all(lambda: [restorer.check() for restorer in restorers])


def apply_all(restorers: Sequence[Restorer], comm: Communicator) -> None:
    """Apply checked restorers: first the undoable ones, and once those have worked on all ranks, the rest.

    The rest only copy between tensors and into containers. So the weights of an ordinary model need no backup.
    """
    begun: list[Restorer] = []

    @torch.no_grad()
    def apply_undoable() -> None:
        for restorer in restorers:
            if restorer.is_undoable:
                begun.append(restorer)
                restorer.apply()

    @torch.no_grad()
    def apply_the_rest() -> None:
        try:
            for restorer in restorers:
                if not restorer.is_undoable:
                    restorer.apply()
        except (FabricError, Warning):
            raise
        except Exception as error:
            raise CheckpointError(
                f"The state is partly loaded. Load it again before using it. {type(error).__name__}: {error}"
            ) from error

    try:
        comm.run_or_raise_all(apply_undoable)
    except BaseException:
        _undo(begun)
        raise
    comm.run_or_raise_all(apply_the_rest)


@torch.no_grad()
def _undo(begun: Sequence[Restorer]) -> None:
    failures = []
    for restorer in reversed(begun):
        try:
            restorer.undo()
        except Exception as error:
            failures.append(f"{type(error).__name__}: {error}")
    if failures:
        warn(f"After a failed load, an object did not take its earlier state back, and may be changed. {failures[0]}")
