"""The checker: compares every variant of an op, and its gradient, with a reference.

| job | modules |
|---|---|
| `ol.check`, split by op and device | `checking`, `shards`; on a cluster, `dask_shards` |
| generating inputs | `inputs/` |
| running kernels in a child process | `sandbox/`; the CUDA simulator's device is `watcher/` |
| deciding whether a result is right | `judging/` |
| running all inputs, and shrinking a failure | `trials/` |
| describing, finding and importing a reference | `references`, `fresh_imports` |
| the report, and repro scripts | `report`; `saved_failures`, `serialization`, `replay` |

The child process imports this package, so this file imports nothing.
"""
