"""Runs jobs on several machines through Dask's `distributed`, which is imported only once a cluster is needed."""
