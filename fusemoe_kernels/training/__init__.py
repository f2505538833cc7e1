"""Training FuseMoE on your own data, and predicting with it."""
