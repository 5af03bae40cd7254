"""Benchmarks of rlkit beside TRL and Unsloth. docs/performance.md has the commands and results."""
