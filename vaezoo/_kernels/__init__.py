"""With what code a layer is computed. Tensors in, tensors out; only this package asks what the device is.

`torch/` holds the plain formulas, which the other two backends are tested against and which compilers see.
`cpu/` and `triton/` hold faster kernels with the same signatures. `select.py` picks one of the three.
"""
