"""How the terminal displays a turn: once, for a prompt or a pipe, or in an interactive chat."""
