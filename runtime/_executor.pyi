from typing import Any, TypeAlias

from oarlock.op_registry import _native
from oarlock.runtime.ir.graph import Array

_Described: TypeAlias = tuple[str, tuple[int, ...]]

class Executor:
    def __init__(
        self,
        value_count: int,
        inputs: list[tuple[str, int, str | None, list[int] | None, str]],
        outputs: list[int],
        nodes: list[tuple[_native.Op, str, dict[int, list[int]], dict[int, Any]]],
        weights: list[tuple[str, int, Array, bool]],
        threads: int,
        target: str,
        card: int,
        /,
    ) -> None: ...
    def run(
        self,
        feeds: list[Any],
        timeout: float | None,
        profile: list[tuple[int, str, int, int, list[_Described]]] | None,
        resident: dict[int, tuple[str, tuple[int, ...], int]] | None = None,
        /,
    ) -> list[Any]: ...
    def describe(self, feeds: list[_Described], /) -> list[_Described | None]: ...
    def cached_plans(self) -> int: ...
    def device_copies(self) -> int: ...
