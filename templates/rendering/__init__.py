"""A conversation becomes a prompt, through the model's own template."""
