"""Simulated instruments, processes and faults, for the demo, the tests and the benchmarks."""
