"""Runs the PTX that Triton compiles for an NVIDIA GPU on CPU tensors, warp by warp.

Unlike Triton's interpreter it has real bfloat16 and tf32, and the compiler's layouts, pipelines and
barriers. Every access is checked against the bounds of the kernel's arguments, and the machine code
is scanned for a known fault of ptxas. docs/hardware.md says what that proves.

    card.py            `simulated_gpu` and `run_simulated`, which tests use
    assembler.py       from PTX to numbered instructions
    machine.py         builds the C++ here, and hands it a launch
    miscompilation.py  the scan
"""
