"""The checker: holds every variant of an op, and its gradient, against a numpy reference.

| step | modules |
|---|---|
| what to try | `space`, `sweep`, `values`, `draws`, `cases` |
| running kernels, in a child process | `child`, `worker`, `builds`, `diagnosis` |
| CUDA: its builds, and the device that watches them | `devices`; `simulation`, `watcher/` |
| what is right | `references`, `oracle`, `tolerance`, `allowances`, `differences` |
| one input; all inputs; the smallest | `trial`; `campaign`; `shrinking` |
| telling the user | `checking`, `parts`, `report`, `wording`, `replay` |

The child process imports this package, so this file imports nothing.
"""
