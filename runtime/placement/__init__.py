"""Where a model's layers go and how large its context is: arithmetic, with no native code."""
