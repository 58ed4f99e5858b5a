"""Spreads a check over a Dask cluster.

Each kind of device gets the whole check, since it may run targets that no other does; its workers
each take a share of the inputs.
"""

from __future__ import annotations

import functools
import pickle
import runpy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from oarlock.checker import saved_failures
from oarlock.checker.references import find_reference, reference_files
from oarlock.checker.report import Findings
from oarlock.checker.shards import Shard, run_shards
from oarlock.checker.trials.campaign import Effort
from oarlock.fleet import cluster, shipment
from oarlock.op_registry import introspection
from oarlock.op_registry.errors import Error
from oarlock.progress import Progress

# One shard, without its op: the op's name, its reference if one was given, and its effort.
Request = tuple[str, bytes, Effort]
# Its findings, and for each failure what its repro script holds.
Reply = tuple[Findings, list[dict[str, Any]]]


def run_on_fleet(
    client: Any, shards: Sequence[Shard], progress: Progress
) -> tuple[list[Shard], list[Findings]]:
    """Runs whole shards of one library in shares. Gives each share's shard, and its findings."""
    library = introspection.library_of(shards[0].op)
    for shard in shards:
        if shard.reference is None:
            find_reference(shard.op)  # Imports what it needs, so that this is packed too.
    beside = {x for shard in shards for x in reference_files(shard.op)}
    packed = shipment.pack(library, beside)
    references = [shipment.pickle_function(shard.reference) for shard in shards]

    def job(device: cluster.Device, share: tuple[int, int]) -> cluster.Job:
        requests = [
            (shard.op.__name__, reference, replace(shard.effort, share=share))
            for shard, reference in zip(shards, references, strict=True)
        ]
        return cluster.Job(device, functools.partial(_check_on_worker, packed, requests), False)

    replies: dict[cluster.Job, list[Reply] | None] = {}
    with cluster.connected(client) as connection:
        kinds = cluster.devices(connection)
        jobs = [job(x, (i, len(kinds[x]))) for x in kinds for i in range(len(kinds[x]))]
        progress(packed.name, 0)
        for done, reply in cluster.run(connection, jobs):
            replies[done] = reply
            progress(packed.name, len(replies) / len(jobs))

    lost = {each.device for each in jobs if replies[each] is None}
    if lost == set(kinds):
        raise Error(f"{packed.name} was not checked: the workers have died")
    # In the jobs' order, so that one seed gives one report.
    pairs = [
        (shard, _with_local_scripts(shard, *reply))
        for each in jobs
        for shard, reply in zip(shards, replies[each] or (), strict=False)
    ]
    findings = [found for _, found in pairs]
    for device in sorted(lost):
        findings[0].note(f"the check on {device} is incomplete: its workers have died")
    checked = {variant.partition("@")[2] for found in findings for _, variant in found.tallies}
    checked |= {target for found in findings for target in found.targets}
    for target in introspection.targets_of(library):
        if checked and target not in checked:
            findings[0].note(f"no worker runs the target {target}, so it was not checked")
    return [shard for shard, _ in pairs], findings


def _check_on_worker(packed: shipment.Shipment, requests: Sequence[Request]) -> list[Reply]:
    library = shipment.unpack(packed)
    shards = [Shard(library[name], pickle.loads(given), effort) for name, given, effort in requests]
    replies = []
    for findings in run_shards(shards):
        scripts = [runpy.run_path(failure.repro)["FAILURE"] for failure in findings.failures]
        findings.failures = [
            replace(x, message=x.message.replace(packed.root, "")) for x in findings.failures
        ]
        findings.allowed = {
            tuple(part.replace(packed.root, "") for part in key): replace(
                x, message=x.message.replace(packed.root, "")
            )
            for key, x in findings.allowed.items()
        }
        replies.append((findings, scripts))
    return replies


def _with_local_scripts(
    shard: Shard, findings: Findings, scripts: Sequence[dict[str, Any]]
) -> Findings:
    """Repro scripts must be on this machine, and load the user's own files."""
    source = shard.source
    findings.failures = [
        replace(failure, repro=saved_failures.write_script(source, script))
        for failure, script in zip(findings.failures, scripts, strict=True)
    ]
    return findings
