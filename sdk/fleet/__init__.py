"""Runs work on a Dask cluster: `shipment` takes a library there, and `cluster` places the jobs.

The checker and the tuner each say what their jobs are. Dask is imported only when one runs.
"""
