"""FuseMoE's linear mixer with the LayerNorms on both sides of it. Only a CPU has kernels."""
