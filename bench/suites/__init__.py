"""The workloads. Each module has `ROWS`, and `measure`, which yields the chosen rows' results."""
