"""Seeing what the gates do."""
