"""The little that framework-neutral code must know about the other processes of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from surefit.errors import UserError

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

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait. All get its result, or its UserError."""
        result, error = None, None
        if self.first:
            try:
                result = action()
            except UserError as caught:
                error = caught.args
        result, error = self.gather([result, error])[0]
        if error:
            raise UserError(*error)
        return result  # type: ignore[return-value]


ALONE = Ranks()
