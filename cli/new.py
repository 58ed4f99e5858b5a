"""Makes the folder NAME, with a working op and its gradient, a reference, a test and packaging."""

from __future__ import annotations

import argparse
import os
import shlex
from pathlib import Path

from oarlock.cli.common import print_json
from oarlock.scaffold import create_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="of the folder, the op and the Python package")
    parser.add_argument("--cuda", action="store_true", help="give the op CUDA kernels too")


def run(args: argparse.Namespace) -> int:
    folder = Path(args.name)
    paths = create_project(folder, cuda=args.cuda)
    if args.json:
        print_json({"path": os.path.abspath(folder), "files": [path.name for path in paths]})
    else:
        print(*paths, sep="\n")
        print(f"\nNext: oarlock check {shlex.quote(f'{folder / folder.name}.cc')}")
    return 0
