"""Rendered predictions, tables and the HTML report."""
