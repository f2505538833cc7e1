"""The steps of `read_tables`. Only it imports them, since they import polars."""
