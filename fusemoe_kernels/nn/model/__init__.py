"""The FuseMoE model and its parts."""
