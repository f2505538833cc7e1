"""Layers, losses and the FuseMoE model."""
