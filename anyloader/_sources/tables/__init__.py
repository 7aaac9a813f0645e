"""`table()`: CSV, TSV, JSON, JSON Lines and Parquet files as rows of typed columns."""
