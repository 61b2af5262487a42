"""Everything between a request and the model: store, server and engine."""

VERSION = "0.1.0"
