"""The types that the references share."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Ints: TypeAlias = Sequence[int]
Arguments: TypeAlias = dict[str, Any]
"""One drawn call: a shape or an array for each tensor, and the attributes' values."""
