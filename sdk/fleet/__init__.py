"""Runs work on a Dask cluster: `shipment` takes a library there, and `cluster` places the jobs.

`functions` pickles the Python that goes along. An op's own pickle is made of the same two.
The checker and the tuner each say what their jobs are. Dask is imported only when one runs.
"""
