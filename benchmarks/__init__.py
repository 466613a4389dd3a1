"""`python -m benchmarks` times polycore beside its rivals and writes docs/benchmarks/."""
