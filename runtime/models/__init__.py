"""The server's loaded models: resolving a name, and starting, reloading and stopping engines."""
