"""Loads garbled copies of a Paddle model: `python paddle_fuzz.py MODEL FOLDER COUNT`.

It prints how many of them loaded. After a failure, FOLDER holds the files at fault.
"""

import contextlib
import random
import re
import resource
import signal
import sys
from pathlib import Path

from oarlock import runtime as rt
from oarlock.runtime.passes import optimize

JSON_VALUES = [b"0", b"-1", b"7", b"1e999", b"99999999999999999999", b"null", b"[]", b"{}", b'"x"']


def garbled(data, is_json, rng):
    """JSON gets another value somewhere, since hardly any other change gets past its parser."""
    if is_json:
        value = rng.choice([*re.finditer(rb'-?\d+(?=[],}])|(?<=:)"[^"]*"|true|false', data)])
        return data[: value.start()] + rng.choice(JSON_VALUES) + data[value.end() :]
    at = rng.randrange(len(data))
    return data[:at] + bytes([rng.choice([0, 1, 2, 127, 255, data[at] ^ 1])]) + data[at + 1 :]


def main(model, folder, count):
    originals = {folder / x.name: x.read_bytes() for x in (model, model.with_suffix(".pdiparams"))}
    optimize(rt.load(model))
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    rng, loaded = random.Random(0), 0
    for _ in range(count):
        signal.alarm(120)  # A garbled model may need a family that has yet to be built.
        [victim] = rng.choices(list(originals), [5, 1])
        for path, data in originals.items():
            path.write_bytes(garbled(data, path.suffix == ".json", rng) if path == victim else data)
        try:
            graph = rt.load(folder / model.name)
        except rt.ModelError as error:
            assert str(folder / model.name) in str(error), error
        else:
            loaded += 1
            with contextlib.suppress(rt.ModelError):
                optimize(graph)
    print(loaded)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
