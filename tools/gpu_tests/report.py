"""The report of a run. Its file is replaced after each event, so it is whole at any moment."""

from __future__ import annotations

import os
import textwrap
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_FAILURES = ("failed", "crashed", "hung")
_DETAIL_LENGTH = 6000


class Result(NamedTuple):
    outcome: str
    """"passed", "skipped", one of _FAILURES, "running" or "not run"."""
    seconds: float = 0
    detail: str = ""
    figures: Sequence[str] = ()

    def line(self, test: str) -> str:
        """With the reason for a skip, or the gist of a failure."""
        lines = self.detail.splitlines()
        errors = [line[1:].strip() for line in lines if line.startswith("E ")]
        gist = f": {(errors or lines[-1:])[0][:200]}" if lines else ""
        outcome = self.outcome.upper() if self.outcome in _FAILURES else self.outcome
        return f"{outcome:8}{self.seconds:6.1f} s  {test}{gist}"


class Report:
    """Also prints each result as it comes."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._started = time.time()
        self._verdict = "UNFINISHED: the run is under way, or was cut off"
        self._descriptions: dict[str, Sequence[str]] = {}
        self._stages: dict[str, Sequence[str]] = {}
        self._results: dict[str, Result] = {}
        self._write()

    def describe(self, title: str, lines: Sequence[str]) -> None:
        self._descriptions[title] = lines
        print(_section(title, lines), flush=True)
        self._write()

    def plan(self, title: str, tests: Sequence[str]) -> None:
        self._stages[title] = tests
        self._results |= dict.fromkeys(tests, Result("not run"))
        self._write()

    def record(self, test: str, result: Result) -> None:
        self._results[test] = result
        self._write()
        if result.outcome != "running":
            print(result.line(test), *result.figures, sep="\n", flush=True)

    def finish(self, problem: str | None = None) -> int:
        """Gives the exit status. `problem` is why the run has ended early."""
        outcomes = {result.outcome for result in self._results.values()}
        if not problem and outcomes.intersection(_FAILURES):
            problem = "see the failures"
        if not problem and "passed" not in outcomes:
            problem = "no test has passed"
        self._verdict = f"FAILED: {problem}" if problem else "PASSED"
        self._write()
        failures = [result.line(test) for test, result in self._failures()]
        print("", *failures, *self._summary(), f"The report is {self._path}", sep="\n", flush=True)
        return int(bool(problem))

    def _failures(self) -> list[tuple[str, Result]]:
        return [(test, x) for test, x in self._results.items() if x.outcome in _FAILURES]

    def _figures(self) -> list[str]:
        return [line for result in self._results.values() for line in result.figures]

    def _summary(self) -> list[str]:
        results = self._results.values()
        counts = [f"{n} {outcome}" for outcome, n in Counter(x.outcome for x in results).items()]
        if missed := sum("MISSED" in line for line in self._figures()):
            counts.append(f"{missed} of the speed targets missed")
        reasons = Counter(x.detail for x in results if x.outcome == "skipped")
        start = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self._started))
        return [
            self._verdict,
            f"{', '.join(counts) or 'no tests'}; {time.time() - self._started:.0f} s from {start}",
            *(f"    {n} skipped: {_shortened(why, 200)}" for why, n in reasons.most_common()),
        ]

    def _sections(self) -> Iterator[tuple[str, Sequence[str]]]:
        yield from self._descriptions.items()
        yield "Figures", self._figures()
        for title, tests in self._stages.items():
            yield title, [self._results[test].line(test) for test in tests]
        for test, result in self._failures():
            yield f"{result.outcome.upper()} {test}", [_shortened(result.detail, _DETAIL_LENGTH)]

    def _write(self) -> None:
        sections = [_section(title, lines) for title, lines in self._sections() if lines]
        text = "\n".join([*self._summary(), "", *sections])
        if self._path.exists() and not self._path.is_file():  # a device, or a pipe
            raise SystemExit(f"the report must be a plain file, and {self._path} is none")
        draft = self._path.with_name(f"{self._path.name}.part")
        draft.write_text(text, encoding="utf-8", errors="replace")
        os.replace(draft, self._path)


def _section(title: str, lines: Sequence[str]) -> str:
    return title + "\n" + textwrap.indent("\n".join(lines), "    ") + "\n"


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"
