"""Rows of CSV, TSV, xlsx, JSON and Parquet files, as people save them."""
