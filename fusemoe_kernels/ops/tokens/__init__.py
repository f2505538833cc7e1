"""What FuseMoE does with its tokens [M, Lq, B, D] around the experts. Only a CPU has kernels."""
