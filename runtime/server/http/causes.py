"""The log's view of an error, where app.py imports it from."""

from fireside.runtime.server.http.errors import cause as cause
