"""Runs kernels in a child process, on guarded memory and under sanitizers."""
