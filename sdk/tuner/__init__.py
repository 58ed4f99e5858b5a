"""The tuner: finds an op's fastest correct candidate for this device, and records it.

| job | modules |
|---|---|
| `ol.tune` | `tuning`, `session`, `records`; on a cluster, `dask_tuning` |
| `oarlock bench` | `comparison` |
| what to try, and on which arguments | `candidates`, `inputs`, `layouts`, `sizes` |
| building, verifying and timing one candidate | `measuring/` |
| choosing among them | `search/` |
| the report, as text and as a page | `result`; `page`, `plot` |

The child process imports this package, so this file imports nothing.
"""
