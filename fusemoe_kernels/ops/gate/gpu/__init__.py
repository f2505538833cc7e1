"""The Triton kernels of the gates and their balance losses."""
