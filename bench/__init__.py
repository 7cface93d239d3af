"""Benchmarks of single ops (`python -m bench`) and whole models (`python -m bench.models`)."""
