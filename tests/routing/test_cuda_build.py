import shutil

import pytest
import torch

from fusemoe_kernels.runtime.availability import native_module


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_built_the_cuda_kernels_and_they_load_without_a_driver():
    problem = native_module().cuda.probe(0)
    assert bool(problem) != torch.cuda.is_available(), problem
