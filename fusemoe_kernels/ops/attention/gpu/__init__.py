"""The Triton kernels of mTAND attention. Importing a module here imports Triton."""
