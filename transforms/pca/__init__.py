"""Standardisation and principal components, of tables and of datasets."""
