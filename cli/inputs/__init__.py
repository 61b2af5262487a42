"""Read a command's input: files, images, piped text and rows."""
