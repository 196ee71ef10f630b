"""Times the library beside its peers on a GPU: `python -m benchmarks --help`."""
