"""Mixture-of-experts layers, with their pools of experts and their losses."""
