"""The reference for transpose.cc."""

import numpy as np
from hypothesis import strategies as st

import oarlock as ol
from oarlock.builtin_ops.ref_types import Arguments, Array, Ints


@st.composite
def _transposes(draw: st.DrawFn) -> Arguments:
    # Sides around the tile widths, thin ones, and ones past a block, up to about 100,000 elements.
    sides = st.sampled_from([2, 3, 4, 1, 5, 7, 8, 9, 15, 16, 17, 33, 67, 131, 300, 2100])
    shape: list[int] = []
    for _ in range(draw(st.sampled_from([2, 3, 4, 2, 3, 5, 6, 1, 0]))):
        side = draw(sides)
        shape.append(side if side * np.prod(shape) <= 100_000 else 2)
    if shape and draw(st.integers(0, 20)) == 20:
        shape[0] = 0
    offset = draw(st.sampled_from([0, len(shape)]))
    perm = [axis - offset for axis in draw(st.permutations(range(len(shape))))]
    return {"x": tuple(draw(st.permutations(shape))), "perm": draw(st.sampled_from([perm, None]))}


@ol.reference(inputs=_transposes())
def transpose(x: Array, perm: Ints | None = None) -> Array:
    return np.transpose(x, perm)
