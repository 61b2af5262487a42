"""Many requests as one job: the rows of a table, or the parts of a long document."""
