"""What commands share: option groups, argument checks and the text of `--help`."""
