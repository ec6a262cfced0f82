"""The CPU's kernels in C. `building.py` compiles `kernels.c` on first use, and without it torch's operators serve."""
