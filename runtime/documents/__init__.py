"""The text of PDFs, Word files and workbooks, read under a cap on time and memory."""
