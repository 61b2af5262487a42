"""The text of a Word file, with its lists, tables, notes and equations."""
