"""Checks every op of a library from a test suite, with one line:

test_ops = checks("rms_norm.cc")
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pytest

import oarlock as ol
from oarlock.op_registry import introspection

StrPath = str | os.PathLike[str]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("oarlock")
    group.addoption("--oarlock-seed", type=int, metavar="N", help="the seed of each op's check")
    group.addoption(
        "--oarlock-budget", type=float, metavar="SECONDS", help="the budget of each op's check"
    )


def checks(
    source: ol.Library | StrPath | Iterable[StrPath],
    reference: Mapping[str, Callable[..., Any]] | None = None,
    **options: Any,
) -> Callable[..., None]:
    """A test for each op of a library, or of sources named from the calling file's folder.

    `reference` and the options are those of `ol.check`.
    """
    if isinstance(source, ol.Library):
        library = source
    else:
        folder = os.path.dirname(inspect.stack(0)[1].filename)
        paths = [source] if isinstance(source, str | os.PathLike) else source
        library = ol.load([os.path.join(folder, path) for path in paths])
    ops = [op for op in library if introspection.forward_of(op) is None]

    @pytest.mark.parametrize("op", ops, ids=[op.__name__ for op in ops])
    def test(op: ol.Op, pytestconfig: pytest.Config) -> None:
        chosen = dict(options)
        for name in ("seed", "budget"):
            if (value := pytestconfig.getoption(f"oarlock_{name}", None)) is not None:
                chosen[name] = value
        report = ol.check(op, (reference or {}).get(op.__name__), **chosen)
        if not report.passed:
            pytest.fail(str(report), pytrace=False)

    return test
