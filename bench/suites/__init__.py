"""The workloads. Each module has `ROWS`, and `measure`, which yields the selected rows' results."""
