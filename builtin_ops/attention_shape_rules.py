"""Shape rules for attention.cc."""

from oarlock import sizes
from oarlock.sizes import Shape


def _enlarged(rows: Shape, *masks: Shape) -> Shape:
    """The shape of the scores but for the keys, once it has grown to fit the masks."""
    return sizes.broadcast(rows, *(mask[:-1] for mask in masks if mask is not None))


def attention(q: Shape, k: Shape, v: Shape, mask: Shape, scored: Shape, broadcast: bool) -> Shape:
    rows = (*sizes.broadcast(q[:-2], k[:-2], v[:-2]), q[-2])
    return (*(_enlarged(rows, mask, scored) if broadcast else rows), v[-1])


def self_attention(qkv: Shape, mask: Shape, scored: Shape, heads: int, broadcast: bool) -> Shape:
    *batch, length, width = qkv
    if broadcast:
        *batch, _, length = _enlarged((*batch, heads, length), mask, scored)
    return (*batch, length, width // 3)
