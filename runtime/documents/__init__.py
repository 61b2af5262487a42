"""Extract the text of PDFs, Word files and workbooks, under limits on time and memory."""
