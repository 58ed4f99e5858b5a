"""What a tuning found, as data and as text."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from oarlock.op_registry import markup
from oarlock.op_registry.text import count, duration, table

FORMAT_VERSION = 1
TIE = 1.05
"""Times within this factor of each other count as equal."""
_MOST_SHOWN = 8


@dataclass(frozen=True)
class Trial:
    """One candidate that was tried."""

    variant: str
    """`name@target`, as `using` takes it."""
    knobs: dict[str, int]
    threads: int
    seconds: float
    """Of one call, in its fastest sample, or second of ten or more; infinite for a failure."""
    status: str
    """"ok", "wrong", "crash", "hang", "error" or "unverified"."""
    samples: int = 0
    message: str = ""

    @property
    def label(self) -> str:
        """The variant with its knobs."""
        return " ".join([self.variant, *(f"{name}={x}" for name, x in self.knobs.items())])

    def to_json(self) -> dict[str, Any]:
        """Its fields; a time that was not measured is null."""
        return {**asdict(self), "seconds": self.seconds if self.status == "ok" else None}


@dataclass(frozen=True)
class Result:
    """The result of `ol.tune`. It prints as a table of the fastest trials and the failures."""

    op: str
    call: str
    """The dtypes, shapes and attributes that were timed."""
    device: str
    cap: int
    """The most threads that a call may use; the record is for calls with this cap."""
    best: Trial | None
    """None if no candidate was right."""
    trials: list[Trial]
    """In the order of their first timing, which starts with the untuned choice."""
    candidates: int
    """How many there are; the budget may not have reached them all."""
    gain: float
    """How many times as fast `best` ran as the untuned choice, on fresh samples."""
    seconds: float
    """What the tuning took, without the builds that the budget leaves out."""
    notes: list[str]
    record: str | None
    """The line for the tuning file. None if nothing was settled."""
    saved_to: str | None = None
    others: list[Result] = field(default_factory=list)
    """From a fleet: the results for its other kinds of device."""

    @property
    def devices(self) -> list[Result]:
        """This result and the others, each on its own."""
        return [replace(self, others=[]), *self.others]

    def to_json(self) -> dict[str, Any]:
        """This device's part of what `oarlock tune --json` prints."""
        plain = {name: value for name, value in vars(self).items() if name != "others"}
        best = self.best.to_json() if self.best else None
        return {**plain, "best": best, "trials": [trial.to_json() for trial in self.trials]}

    def verdict(self) -> str:
        """One line on what was chosen."""
        if self.best is None:
            return "FAILED: no candidate is right"
        choice = f"{self.best.label} on {count(self.best.threads, 'thread')}"
        word = self._status_word()
        if self.best == self.trials[0]:
            return f"{word}: {choice}, the untuned choice"
        if self.trials[0].status != "ok":
            return f"{word}: {choice}; the untuned choice failed ({self.trials[0].status})"
        return f"{word}: {choice}, {self.gain:.2f}x as fast as untuned"

    def _status_word(self) -> str:
        """What the timings allow the choice to be called."""
        if self.record is None:
            return "undecided"
        is_beaten = self.best and any(TIE * x.seconds < self.best.seconds for x in self.trials)
        return "chosen" if is_beaten else "best"

    def effort(self) -> str:
        """One line on how much was tried."""
        failed = Counter(trial.status for trial in self.trials if trial.status != "ok")
        text = f"tried {len(self.trials)} of {count(self.candidates, 'candidate')}"
        return f"{text} in {self.seconds:.1f} s" + "".join(f", {n} {x}" for x, n in failed.items())

    def leaders(self) -> list[Trial]:
        """The choice, the fastest others, and the untuned choice."""
        right = [trial for trial in self.trials if trial.status == "ok"]
        ranked = sorted(right, key=lambda trial: (trial != self.best, trial.seconds))
        return [x for i, x in enumerate(ranked) if i < _MOST_SHOWN or x == self.trials[0]]

    def failures(self) -> list[str]:
        """A line for each variant and way of failing, with its first example."""
        alike: dict[tuple[str, str], list[Trial]] = {}
        for trial in self.trials:
            if trial.status != "ok":
                alike.setdefault((trial.variant.partition("@")[0], trial.status), []).append(trial)
        return [
            f"{first.status}: {first.label}{f' and {len(rest)} more' if rest else ''}: "
            f"{first.message}"
            for first, *rest in alike.values()
        ]

    def rows(self) -> list[list[str]]:
        """The table of the leaders, under its header."""
        rows = [["candidate", "threads", "time", "samples", ""]]
        for trial in self.leaders():
            is_tie = self.best and trial.seconds < self.best.seconds <= TIE * trial.seconds
            marks = [self._status_word()] if trial == self.best else ["tie"] if is_tie else []
            marks += ["untuned"] * (trial == self.trials[0])
            cells = str(trial.threads), duration(trial.seconds), str(trial.samples)
            rows.append([trial.label, *cells, ", ".join(marks)])
        return rows

    def _title(self) -> str:
        return f"{self.op}({self.call}) on {self.device}, up to {count(self.cap, 'thread')}"

    def __str__(self) -> str:
        lines = [
            self._title(),
            table(self.rows()) if self.best else "",
            *self.failures(),
            *(f"note: {note}" for note in self.notes),
            self.effort(),
            self.verdict(),
            f"saved to {self.saved_to}" if self.saved_to else "",
        ]
        return "\n\n".join(["\n".join(filter(None, lines)), *map(str, self.others)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return markup.block(
            markup.paragraph(self._title()),
            markup.table(self.rows(), numbers=(1, 2, 3)) if self.best else None,
            *map(markup.verbatim, self.failures()),
            *(markup.paragraph(f"note: {note}") for note in self.notes),
            markup.paragraph(self.effort()),
            markup.paragraph(self.verdict(), strong=True),
            markup.paragraph(f"saved to {self.saved_to}") if self.saved_to else None,
        ) + "".join(other._repr_html_() for other in self.others)
