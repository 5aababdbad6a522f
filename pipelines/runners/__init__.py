"""Running Beam jobs: locally, on Dask and on Dataflow."""
