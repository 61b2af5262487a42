"""One module per protocol: each decodes into a ChatRequest and encodes from its events."""
