"""Examples from Hypothesis strategies, the same ones for the same seed."""

from __future__ import annotations

import warnings
from typing import Any
from unittest import mock

import hypothesis
from hypothesis.errors import HypothesisException
from hypothesis.internal.conjecture.providers import HypothesisProvider
from hypothesis.strategies import SearchStrategy

from oarlock.op_registry import locks

_lock = locks.WorkLock()


def examples(strategy: SearchStrategy[Any], count: int, seed: int) -> list[Any]:
    """Up to `count` examples, the simplest first."""
    found: list[Any] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(example: Any) -> None:
        found.append(example)

    # Hypothesis mixes in constants from whatever modules happen to be imported, and caches them in
    # the working directory. A seed would then mean something else in a repro script.
    no_constants = mock.patch.object(
        HypothesisProvider, "_maybe_draw_constant", lambda *_, **__: None, create=True
    )
    with _lock, no_constants, warnings.catch_warnings(action="ignore"):
        try:
            collect()
        except HypothesisException as error:
            raise ValueError(f"a strategy in @ol.reference gives no examples: {error}") from error
    return found
