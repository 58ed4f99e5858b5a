"""Loads and runs garbled copies of the fixture. After a failure, the last one is left behind."""

import contextlib
import json
import random
import resource
import signal
from pathlib import Path

from graphs import ramp, status

import oarlock as ol
from oarlock import runtime as rt

FIXTURE = Path(__file__).with_name("fixtures") / "v1.oarlock"
SPARE_BYTES = 1 << 30
SECONDS_EACH = 20
ODD_VALUES = [None, True, -1, 0, 3, 2**31, 2**63, 10**400, 1.5, float("nan"), "", "x", "\ud800"]
ODD_VALUES += ["\0", "F64", "float16", [], [[]], [0] * 40, [2**62, 2**62], {}, {"float": []}]


def places(value):
    """Each container in some JSON, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def garble_json(value, rng):
    (container, key), (other, other_key) = rng.choices(list(places(value)), k=2)
    action = rng.randrange(5)
    if action == 0:
        del container[key]
    elif action == 1 and isinstance(container, dict):
        container[rng.choice(["", "\ud800", "x"])] = container.pop(key)
    else:
        new = rng.choice(ODD_VALUES) if action < 4 else other[other_key]
        container[key] = json.loads(json.dumps(new))


def garbled(data, rng):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    fields = json.loads(header["__metadata__"]["oarlock.graph"])
    level = rng.randrange(4)
    if level == 0:
        at = rng.randrange(len(data))
        return data[:at] + rng.randbytes(1) + data[at + 1 :]
    if level == 1:
        garble_json(header, rng)
    else:
        garble_json(fields, rng)
        header["__metadata__"]["oarlock.graph"] = json.dumps(fields)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def main(folder, count):
    """How many of the copies loaded."""
    data, path, loaded = FIXTURE.read_bytes(), Path(folder) / "garbled.oarlock", 0
    rt.Predictor(FIXTURE).run({"x": ramp(2, 4)})
    cap = status("VmSize") * 1024 + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for seed in range(count):
        path.unlink(missing_ok=True)
        path.write_bytes(garbled(data, random.Random(seed)))
        signal.alarm(SECONDS_EACH)
        try:
            predictor = rt.Predictor(path, optimize=seed % 2 == 0)
        except rt.ModelError as error:
            assert str(error).startswith(str(path))
            continue
        loaded += 1
        with contextlib.suppress(TypeError, ValueError, MemoryError, ol.KernelError):
            predictor.run({"x": ramp(2, 4)})
    return loaded
