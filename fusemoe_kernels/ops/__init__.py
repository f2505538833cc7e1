"""The operations, one folder for each family."""
