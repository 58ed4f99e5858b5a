import numpy as np
from hypothesis import strategies as st

import oarlock as ol


@ol.reference(mask=st.integers(0, 1))
def mean_pool(tokens, mask):
    total = np.sum(tokens, axis=1, where=mask[..., None] != 0)
    norm = np.linalg.norm(total, axis=-1, keepdims=True)
    return total / np.where(norm == 0, 1, norm)
