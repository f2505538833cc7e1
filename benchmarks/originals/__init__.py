"""Modules written in the manner of the research code, with its names, attributes and faults.

They are what `fusemoe_kernels.compat` is timed against and what `accelerate` is tested on.
"""
