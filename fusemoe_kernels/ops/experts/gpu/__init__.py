"""The experts' Triton kernels. launchers.py says which of them a call runs."""
