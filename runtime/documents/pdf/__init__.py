"""The text of a PDF, with its layout, form fields, comments and scanned pages."""
