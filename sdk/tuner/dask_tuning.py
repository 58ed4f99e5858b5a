"""Tunes one call on each kind of device in a Dask cluster."""

from __future__ import annotations

import functools
import os
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

from oarlock.checker.arrays import Arguments
from oarlock.checker.references import Function, find_reference, reference_files
from oarlock.fleet import cluster, shipment
from oarlock.op_registry import _native, introspection
from oarlock.op_registry.errors import Error
from oarlock.op_registry.op import Op
from oarlock.progress import Progress
from oarlock.tuner import layouts
from oarlock.tuner.candidates import NodeUse
from oarlock.tuner.result import Result
from oarlock.tuner.session import tune_here


def tune_on_fleet(
    client: Any,
    op: Op,
    arguments: Arguments,
    reference: Function | None,
    budget: float,
    progress: Progress,
    node: NodeUse | None = None,
) -> Iterator[Result]:
    """The results as they come. Each device has the whole budget, and its machine to itself."""
    if reference is None:
        find_reference(op)  # Imports what it needs, so that this is packed too.
    packed = shipment.pack(introspection.library_of(op), reference_files(op))
    pickled = shipment.pickle_function(reference)
    call = op.__name__, arguments, layouts.layouts_of(arguments)
    task = functools.partial(_tune_on_worker, packed, *call, pickled, budget, node)
    with cluster.connected(client) as connection:
        jobs = [
            cluster.Job(device, functools.partial(task, cap), exclusive=True)
            for device in cluster.able_to_run(op, cluster.devices(connection))
            for cap in _caps(device)
        ]
        lost = 0
        progress(op.name, 0)
        for done, (job, result) in enumerate(cluster.run(connection, jobs), 1):
            progress(op.name, done / len(jobs))
            if result is not None:
                yield result
            elif (lost := lost + 1) == len(jobs):
                raise Error(f"{op.name} was not tuned: every worker has died")
            else:
                warnings.warn(
                    f"{op.name} was not tuned for {job.device}: its workers have died", stacklevel=4
                )


def _caps(device: cluster.Device) -> list[int]:
    """The thread caps to tune for: the device's own, unless this process has been given fewer."""
    own = _native.get_num_threads()
    if own >= min(_native.usable_cpus(), device.threads):
        return [device.threads]
    # A LocalCluster leaves OMP_NUM_THREADS=1 in the process that starts it, but not in later ones.
    if os.getenv("OMP_NUM_THREADS") == str(own) == "1" and not os.getenv("OARLOCK_NUM_THREADS"):
        return [own, device.threads]
    return [own]


def _tune_on_worker(
    packed: shipment.Shipment,
    name: str,
    arguments: Arguments,
    places: dict[str, layouts.Layout],
    reference: bytes,
    budget: float,
    node: NodeUse | None,
    cap: int,
) -> Result:
    op, arguments = shipment.unpack(packed)[name], layouts.restored(arguments, places)
    return tune_here(op, arguments, pickle.loads(reference), budget, cap, node=node)
