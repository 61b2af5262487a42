"""Many requests as one job: the rows of a file, or the parts of a long document."""
