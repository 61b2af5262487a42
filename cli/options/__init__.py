"""What commands share: option groups, model names, help and shell completion."""
