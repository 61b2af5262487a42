"""Model files: naming, fetching, converting and finding them."""
