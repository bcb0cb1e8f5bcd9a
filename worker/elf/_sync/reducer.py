"""What an attempt needs of whatever sums the gradients over the members."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import torch

from elf._comm.group import Group

Gradients: TypeAlias = dict[int, torch.Tensor]  # by the index of their parameter


class Reducer(Protocol):
    """An attempt calls these in order. Between `begin` and `end` the parameters have no `grad`."""

    def set_parameters(self, parameters: Sequence[torch.Tensor]) -> None:
        """Between attempts: some may have been replaced, resized, cast or added at the end."""

    def begin(self, group: Group) -> None:
        """Clears the gradients for a new attempt."""

    def backward(self, loss: torch.Tensor, *, last_part: bool, **options: Any) -> None:
        """Runs a backward pass and keeps its gradients. In the last part it may begin to send them."""

    def pass_over(self, loss: torch.Tensor, *, last_part: bool, **options: Any) -> None:
        """In place of `backward`, for a loss that has no weight and may be NaN."""

    def hold(self, *, held: bool) -> None:
        """While it is held, a backward pass sends nothing."""

    @property
    def sent(self) -> int:
        """How many of its collectives it has begun in this attempt. All members begin them in one order."""

    def catch_up(self, sent: int) -> None:
        """Begins as many as another member has, so that some other collective can follow."""

    def take_local(self) -> Gradients:
        """Hands over this member's gradients since the last call, for a job that sums them in a fixed order."""

    def start_reduce(self) -> list[Any]:
        """Sends what is left, without waiting. Returns a report for the other members, which JSON can carry."""

    def finish_reduce(self, reports: Sequence[Sequence[Any]]) -> Gradients:
        """Takes every member's report. Returns the sum for each parameter that had a gradient on some member."""

    def end(self, sums: Gradients, factor: float = 1.0) -> None:
        """Puts `sums`, times `factor`, on their parameters. A dropped attempt ends with none."""

    def close(self) -> None: ...


def accumulate(total: torch.Tensor, term: torch.Tensor) -> torch.Tensor:
    """Adds two gradients, dense or sparse, and uses up both."""
    return term.add_(total) if total.is_sparse and not term.is_sparse else total.add_(term)
