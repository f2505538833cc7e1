"""Distance gates, the top-k choice, and the losses that balance it."""
