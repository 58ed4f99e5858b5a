"""Shows what Oarlock finds on this machine, builds and runs a tiny op, and says what to mend."""

from __future__ import annotations

import argparse
import textwrap
from dataclasses import asdict

from oarlock import diagnosis
from oarlock.builder import cache_writer
from oarlock.cli.common import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--cache", action="store_true", help="show only the cache, and what it holds"
    )
    group.add_argument(
        "--clear-cache", action="store_true", help="delete cached builds, graphs and failures"
    )


def run(args: argparse.Namespace) -> int:
    if args.clear_cache:
        cache_writer.clear()
    topics = ["cache"] if args.cache or args.clear_cache else list(diagnosis.TOPICS)
    findings = {topic: diagnosis.examine(topic) for topic in topics}
    passed = not any(finding.problem for finding in findings.values())
    entries = cache_writer.entries()[::-1] if args.cache else []
    if args.json:
        report = {"passed": passed, **{topic: asdict(x) for topic, x in findings.items()}}
        listed = [{"path": str(x.path), "size_bytes": x.size_bytes} for x in entries]
        print_json({**report, "entries": listed} if args.cache else report)
    else:
        for topic, finding in findings.items():
            lines = [*finding.lines, *([f"PROBLEM: {finding.problem}"] if finding.problem else [])]
            print(f"{topic:10}" + textwrap.indent("\n".join(lines), " " * 10).lstrip())
        for entry in entries:
            print(f"{diagnosis.size_text(entry.size_bytes):>9} {entry.path.parent.name}")
    return 0 if passed else 1
