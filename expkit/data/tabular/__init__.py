"""Tables in CSV, TSV and Parquet files: their cells, the kinds of their columns, and `dataset.table`."""
