"""The files and images that go with a message."""
