"""From a request to its result: render the prompt, run it on an engine, and parse the reply."""
