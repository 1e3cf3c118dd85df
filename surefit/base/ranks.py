"""Communicate with the other processes of a run, in code that serves both torch and JAX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from surefit.base.errors import UserError

T = TypeVar("T")


def _alone(value: Any) -> list[Any]:
    return [value]


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    gather: Callable[[Any], list[Any]] = _alone  # every rank's JSON-like value, on every rank

    @property
    def first(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        """Wait until all ranks are here. Unlike a collective on the GPUs, this may wait for hours."""
        self.gather(None)

    def add_up(self, numbers: Mapping[str, Any], copies: int = 1) -> dict[str, float]:
        """Sum each number over the ranks. Where `copies` adjacent ranks did the same work, one counts."""
        totals: dict[str, float] = {}
        of_each_rank = self.gather({name: float(value) for name, value in numbers.items()})
        for own in of_each_rank[::copies]:
            for name, value in own.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait. All get its result, or its UserError."""
        return self.on_each(action if self.first else lambda: None)[0]  # type: ignore[return-value]

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank. All get all the results, or the first UserError."""
        result, error = None, None
        try:
            result = action()
        except UserError as caught:
            error = caught.args
        outcomes = self.gather([result, error])
        if errors := [error for _, error in outcomes if error]:
            raise UserError(*errors[0])
        return [result for result, _ in outcomes]


ALONE = Ranks()
