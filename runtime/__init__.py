"""Everything between a request and the model: store, server and engine."""

VERSION = "0.2.0"
