"""Random graphs of the built-ins with odd attributes, run on several sets of sizes as they grow.

Each set of sizes is a world. A node stays if it runs in some world, and has results only there.
"""

import contextlib
import itertools
import random

import numpy as np

import oarlock as ol
from oarlock import runtime as rt
from oarlock.runtime.ir.schemas import schema_of

WORLDS = 10
MOST_ELEMENTS = 20_000
FAR = 2**62


class OddGraph:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice
        self.graph, self.worlds = rt.Graph(), {}
        """For each value, its array in each world where it has one."""
        self.floats, self.integers = [], []
        # Every dim differs from the others in the first worlds. The rest have zeros, ones and ties.
        sizes = [self.rng.sample(range(2, 9), 4) for _ in range(WORLDS // 2)]
        sizes += [self.rng.choices([0, 1, 1, 2, 4], k=4) for _ in range(WORLDS // 2)]
        self.sizes = [dict(zip("nhwt", each, strict=True)) for each in sizes]
        for dims in ("nhw4", "nt6", self.pick(["t", "h1", "14w1", "n22h4", "34", "n1w4"])):
            self.input([int(n) if n.isdigit() else n for n in dims])

    def input(self, dims):
        name, is_ranked = f"x{len(self.graph.inputs)}", self.rng.random() < 0.9
        self.graph.inputs.append(rt.Spec(name, np.dtype("f"), tuple(dims) if is_ranked else None))
        shapes = [[sizes.get(n, n) for n in dims] for sizes in self.sizes]
        self.worlds[name] = {i: np.ones(shape, "f") for i, shape in enumerate(shapes)}
        self.floats.append(name)

    def tensor(self, argument):
        if isinstance(argument, str):
            return argument
        array = np.asarray(argument, getattr(argument, "dtype", np.int64))
        self.graph.constants[name := f"c{len(self.graph.constants)}"] = array
        self.worlds[name] = dict.fromkeys(range(WORLDS), array)
        return name

    def call(self, op, *args, **kwargs):
        """Adds a node, and gives its first result's name. Raises Refused if it never runs."""
        schema = schema_of(f"oarlock.{op}")
        params = {param.name: param for param in schema.inputs}
        node = rt.Node(f"oarlock.{op}")
        for name, x in dict(zip(params, args, strict=False), **kwargs).items():
            if params[name].kind != "tensor":
                node.attributes[name] = x
            elif x is not None:
                node.inputs[name] = (
                    [*map(self.tensor, x)] if params[name].is_list else self.tensor(x)
                )
        runs = {}
        for world in range(WORLDS):
            with contextlib.suppress(Refused, ol.KernelError, TypeError, ValueError):
                runs[world] = self.run(node, world)
        if not runs:
            raise Refused
        first = next(iter(runs.values()))
        names = [f"{op}{len(self.graph.nodes)}.{i}" for i in range(len(first))]
        for param, name in zip(schema.outputs, names, strict=False):
            node.outputs[param.name] = names if param.is_list else name
        for i, name in enumerate(names):
            self.worlds[name] = {k: ys[i] for k, ys in runs.items() if len(ys) == len(first)}
            if first[i].dtype == np.float32:
                self.floats.append(name)
            elif first[i].dtype == np.int64 and first[i].ndim <= 1 and first[i].size <= 8:
                self.integers.append(name)
        self.graph.nodes.append(node)
        return names[0]

    def run(self, node, world):
        if any(world not in self.worlds[x] for x in node.reads()):
            raise Refused
        arguments = node.attributes | {
            param: self.worlds[x][world]
            if isinstance(x, str)
            else [self.worlds[y][world] for y in x]
            for param, x in node.inputs.items()
        }
        # The one exception that docs/passes.md makes.
        copies = arguments.get("allowzero") is False and 0 in arguments["shape"]
        if copies and node.inputs["shape"] not in self.graph.constants and not arguments["x"].size:
            raise Refused
        op = ol.registry[node.op]
        planned = next(iter(op._handle.infer(arguments).values()))
        if isinstance(planned, tuple) and np.prod(planned[0], dtype=float) > MOST_ELEMENTS:
            raise Refused
        results = op(**arguments)
        return list(results) if isinstance(results, list | tuple) else [results]

    def example(self, x):
        return next(iter(self.worlds[x].values()))

    def some(self, options, count):
        return self.rng.choices(options, k=count)

    def flag(self):
        return self.pick([False, True])

    def axis(self, x, more=0):
        rank = max(self.example(x).ndim + more, 1)
        return self.rng.randrange(-rank, rank)

    def axes(self, x, count=None, more=0):
        rank = self.example(x).ndim + more
        count = self.rng.randint(0, rank) if count is None else min(count, rank)
        return [axis - rank * self.flag() for axis in self.rng.sample(range(rank), count)]

    def hidden(self, numbers):
        """Sometimes a constant, and sometimes numbers that no rule follows."""
        return self.call("subtract", numbers, 0) if self.rng.random() < 0.15 else numbers

    def size(self, x=None):
        """A vector of one size, computed as exporters do."""
        x = x or self.pick(self.floats)
        size = self.call("gather", self.call("shape", x), [self.axis(x)])
        return (
            self.call("multiply", size, self.pick([2, -1, 0])) if self.rng.random() < 0.2 else size
        )

    def vector(self, x, constants):
        parts = [
            lambda: self.size(x),
            lambda: self.size(x),
            self.size,
            lambda: [self.pick(constants)],
        ]
        return self.call("concat", [part() for part in self.some(parts, self.rng.randint(1, 3))])

    def window(self, x):
        count = max(self.example(x).ndim - 2, 1)
        automatic = self.pick(["none", "none", "same_upper", "same_lower"])
        pads = self.some([0, 1, 2], self.pick([1, count, 2 * count]))
        return self.some([1, 2, 3], count), {
            "strides": self.some([1, 2, 3], self.pick([1, count])),
            "pads": pads if automatic == "none" else [0],
            "dilations": self.some([1, 1, 2], self.pick([1, count])),
            "auto_pad": automatic,
        }

    def convolution(self, x):
        (kernel, window), channels = self.window(x), self.channels(x)
        groups = self.pick([1, 2])
        weight = np.ones((*kernel, channels // groups, 4), "f")
        match self.pick(["conv", "conv", "transposed", "quantized", "pair"]):
            case "conv":
                self.call("conv", x, weight, groups=groups, **window)
            case "transposed":
                weight = np.ones((*kernel, 3, channels), "f")
                self.call("conv_transpose", x, weight, groups=groups, **window)
            case "quantized":
                one, zero = np.float32(1), np.uint8(0)
                x, weight = self.call("quantize", x, one, zero), weight.astype(np.int8)
                self.call("quantized_conv", x, one, zero, weight, one, groups=groups, **window)
            case "pair":
                del window["dilations"]
                weights = np.ones((1, 1, channels, 16), "f"), np.ones((kernel[0], 3, 1, 16), "f")
                self.call("pointwise_depthwise_conv", x, *weights, **window)

    def channels(self, x):
        return (1, *self.example(x).shape)[-1]

    def pool(self, x):
        kernel, window = self.window(x)
        op = self.pick(["max_pool", "average_pool", "argmax_pool"])
        convention = self.pick(["onnx", "onnxruntime", "paddle"])
        self.call(op, x, kernel, ceil_mode=self.rng.random() < 0.3, convention=convention, **window)
        self.call(self.pick(["adaptive_max_pool", "adaptive_average_pool"]), x, kernel)

    def product(self, x):
        weight = np.ones(self.some([1, 2, self.channels(x)], self.rng.randint(1, 3)), "f")
        other = self.pick([x, weight, self.pick(self.floats)])
        self.call("matmul", x, other, transpose_a=self.flag(), transpose_b=self.flag())

    def attend(self, x):
        mask = self.pick([None, self.pick(self.floats), np.ones((2, 1, 1, 1), "f")])
        if self.flag():
            self.call("self_attention", x, mask, self.pick([1, 2]), broadcast=self.flag())
        self.call("attention", x, self.pick([x, *self.floats[:2]]), x, mask, broadcast=self.flag())

    def reduce(self, x):
        op = self.pick(["sum", "wrapping_sum", "mean", "max", "min", "argmax", "argmin"])
        axes = self.axis(x) if op.startswith("arg") else self.axes(x)
        self.call(op, x, self.pick([None, axes, axes]), self.flag())

    def combine(self, x):
        other, row = self.pick(self.floats), np.ones(self.channels(x), "f")
        match self.pick(["binary", "binary", "where", "chain", "norm", "bytes"]):
            case "binary":
                self.call(self.pick(["add", "maximum", "remainder"]), x, self.pick([other, row]))
            case "where":
                self.call("where", self.call("less", x, other), self.pick(self.floats), row)
            case "chain":
                self.call("elementwise", x, [other], "0 1 add")
            case "norm":
                self.call("layer_norm", self.call("batch_norm", x, *[row] * 4), row)
            case "bytes":
                self.call("dynamic_quantize", x, self.flag())

    def view(self, x):
        bounds = self.rng.randint(-5, 4), self.pick([None, self.rng.randint(-5, 5)])
        count = self.rng.randint(0, 2)
        match self.pick(["flatten", "expand", "squeeze", "transpose"]):
            case "flatten":
                self.call("flatten", x, *bounds)
            case "expand":
                self.call("expand_dims", x, self.hidden(self.axes(x, count, count)))
            case "squeeze":
                self.call("squeeze", x, self.pick([None, self.hidden(self.axes(x, 1))]))
            case "transpose":
                self.call("transpose", x, self.pick([None, self.axes(x, FAR)]))

    def reshape(self, x):
        shapes = [
            lambda: self.call("concat", [self.vector(x, [0, 1, 2]), [-1]]),
            lambda: self.call("concat", [[-1], self.size()]),
            lambda: self.hidden([*self.some([0, 0, 1, 2], self.rng.randint(0, 3)), -1]),
            lambda: self.call("shape", self.pick(self.floats)),
        ]
        self.call("reshape", x, self.pick(shapes)(), self.flag())

    def slice(self, x):
        axes = self.axes(x, self.rng.randint(1, 2))
        starts, ends = (self.some([0, 0, 1, -1, 3, -9, FAR], len(axes)) for _ in range(2))
        steps = self.pick([None, None, self.some([1, 2, -1, -2], len(axes))])
        if self.flag():  # As a model takes the first rows of a table, and adds them.
            other = self.pick(self.floats)
            table = np.ones(self.pick([1, 2, 4, 9]), "f")
            rows = self.call("slice", table, [0], self.call("shape", other, -1))
            self.call("add", self.call("add", rows, other), x)
        self.call(
            "slice", x, starts, self.hidden(ends), self.pick([None, self.hidden(axes)]), steps
        )

    def move(self, x):
        axis, axes = self.axis(x), self.axes(x)
        length = (*self.example(x).shape, 1)[axis]
        match self.pick(["concat", "split", "pad", "gather", "tile", "resize"]):
            case "concat":
                self.call("concat", [x, self.pick([x, *self.floats[-3:]])], axis)
            case "split":
                sizes = self.pick([None, self.hidden([1, length - 1])])
                self.call("split", x, sizes, axis, None if sizes else self.rng.randint(1, 4))
            case "pad":
                axes = self.pick([None, axes])
                count = self.example(x).ndim if axes is None else len(axes)
                self.call("pad", x, self.hidden(self.some([0, 1, 2, -1], 2 * count)), axes=axes)
            case "gather":
                self.call("gather", x, np.zeros(self.pick([(), (2,), (1, 3), (0,)]), int), axis)
            case "tile":
                self.call("tile", x, self.pick([[], [2], [1, 1, 3, 1, 0], self.vector(x, [1, 2])]))
            case "resize":
                scales = np.float32(self.some([1, 1, 2, 0.6], len(axes)))
                sizes = self.pick([None, self.some([1, 3], len(axes)), self.size()])
                policy = self.pick(["stretch", "not_larger"])
                scales = scales if sizes is None else None
                self.call("resize", x, sizes, scales, axes, keep_aspect_ratio_policy=policy)

    def create(self, x):
        shape = self.vector(x, [1, 4])
        match self.pick(["full", "broadcast", "arange"]):
            case "full":
                self.call("full", shape, np.float32(1))
            case "broadcast":
                self.call("broadcast_to", x, shape, self.flag())
            case "arange":
                stop = self.call("squeeze", self.size(), [0])
                numbers = self.call("arange", self.pick([0, 0, 1]), stop, self.pick([None, 1, 2]))
                self.call("cast", numbers, "float32")

    def count(self, x):
        """Arithmetic on shapes."""
        shape = self.call("shape", x, self.rng.randint(-5, 2), self.pick([None, None, 3, -1]))
        vector = self.pick([shape, self.vector(x, [-1, 0, 5]), self.pick(self.integers)])
        match self.pick(["where", "slice", "cast", "narrow", "view"]):
            case "where":
                is_open = self.call("equal", vector, self.pick([-1, 0, 4, shape]))
                self.call("where", is_open, self.pick([1, shape]), vector)
            case "slice":
                start, end, step = self.some([0, 1, -1, 2, -9], 3)
                self.call("slice", vector, [start], [end], None, self.pick([None, [step]]))
            case "cast":
                large = self.call("concat", [vector, [self.pick([1, 300, 2**33])]])
                self.call("cast", self.call("cast", large, self.pick(["int32", "int8"])), "int64")
            case "narrow":
                dtype = self.pick([np.int8, np.int32])
                self.call("multiply", np.array([100, 3], dtype), dtype(self.pick([1, 2])))
            case "view":
                self.call("reshape", vector, self.pick([[], [-1], [1, -1]]))

    def grow(self, steps):
        """Adds nodes. Every value is an output."""
        kinds = [self.convolution, self.pool, self.product, self.attend, self.reduce, self.combine]
        kinds += [
            self.view,
            self.reshape,
            self.slice,
            self.move,
            self.move,
            self.create,
            self.count,
        ]
        for kind in self.some(kinds, steps):
            with contextlib.suppress(Refused):
                kind(self.pick(self.floats[:2] * 2 + self.floats))
        written = itertools.chain.from_iterable(node.writes() for node in self.graph.nodes)
        self.graph.outputs = [*map(rt.Spec, written)]
        return self

    def arrays(self, world):
        return {name: x[world] for name, x in self.worlds.items() if world in x}


class Refused(Exception):
    pass
