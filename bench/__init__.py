"""Benchmarks and the runs behind docs/results.md. Run each as `python -m bench.NAME`."""
