"""The cells of xlsx, xls and ods files, as their sheets show them."""
