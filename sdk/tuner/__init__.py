"""The tuner: finds an op's fastest right candidate for this device, and records it.

| step | modules |
|---|---|
| what to try, and on what | `candidates`, `inputs`, `sizes` |
| trying one, in a child process | `runner`, `stopwatch`, `verdicts` |
| choosing | `logbook`, `model`, `search` |
| `ol.tune` | `tuning`, `session`, `records`; on a cluster, `remote` |
| `oarlock bench` | `comparison` |
| telling the user | `result`, `page`, `plot` |

The child process imports this package, so this file imports nothing.
"""
