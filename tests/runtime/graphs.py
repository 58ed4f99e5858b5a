"""Small graphs of the ops in graph_ops.cc."""

import functools
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import oarlock as ol
from oarlock import runtime as rt

SOURCE = Path(__file__).with_name("graph_ops.cc")
UNARY = ["scale", "flip", "flat"]


@functools.cache
def ops():
    return ol.load(SOURCE)


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - 2


def node(op, outputs, name="", **arguments):
    """A node whose str arguments are values, and whose one output is `y` unless it's a dict."""
    inputs = {key: x for key, x in arguments.items() if isinstance(x, str)}
    attributes = {key: x for key, x in arguments.items() if key not in inputs}
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    return rt.Node(f"graph_ops.{op}", inputs, attributes, outputs, name)


def graph(nodes, outputs, inputs=("x",), **constants):
    ops()
    specs = [rt.Spec(x) if isinstance(x, str) else x for x in inputs]
    return rt.Graph(specs, [rt.Spec(name) for name in outputs], list(nodes), constants)


def plain(*args, **constants):
    """A predictor that runs the graph as it is."""
    return rt.Predictor(graph(*args, **constants), optimize=False)


def chain(op, length):
    """From `x` to `y` through so many nodes."""
    names = ["x", *(f"v{i}" for i in range(1, length)), "y"]
    return [node(op, names[i + 1], x=names[i]) for i in range(length)]


def random_graph(rng):
    """Views, in-place ops, constants, planned nodes and data-dependent shapes, wired at random."""
    groups = [["x"], ["w"]]  # Values of one group have one length.
    nodes = []
    for i in range(rng.randint(1, 25)):
        group, y = rng.choice(groups), f"v{i}"
        a, b = rng.choice(group[-3:]), rng.choice(group)
        op = rng.choice([*UNARY * 2, *["add"] * 4, "weigh", "positives", "ramp", "halves"])
        if op in UNARY:
            nodes.append(node(op, y, x=a, **({"k": -1.5} if op == "scale" else {})))
        elif op in ("add", "weigh"):
            nodes.append(
                node(op, y, **({"a": a, "b": b} if op == "add" else {"x": a, "weight": b}))
            )
        elif op == "halves":
            nodes.append(node(op, {"first": y, "second": f"s{i}"}, x=a))
            groups.append(group := [f"s{i}"])
        elif op == "positives":
            nodes.append(node(op, y, x=a))
            groups.append(group := [])
        else:
            counter = rng.choice(["measure", "count_positives"])
            nodes += [node(counter, f"n{i}", x=a), node(op, y, length=f"n{i}")]
            if counter == "count_positives":
                groups.append(group := [])
        group.append(y)
    names = [name for group in groups for name in group]
    return graph(nodes, rng.sample(names, rng.randint(1, 3)), w=ramp(6))


def in_new_process(code, env=None):
    """What the code prints, with this module's names at hand."""
    prelude = f"import sys; sys.path.append({str(SOURCE.parent)!r})\nfrom graphs import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    ops()
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def status(field):
    """A number in this process's /proc status, such as VmRSS in KiB."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])
