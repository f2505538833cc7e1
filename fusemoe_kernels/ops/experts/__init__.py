"""The expert products."""
