"""Check a published model on its trained weights, beside diffusers. This is `vaezoo check`, and takes its arguments.

python examples/check_published.py qwen-image-vae [PHOTOGRAPH] [--device DEVICE]
"""

import runpy
import sys

sys.argv.insert(1, "check")
runpy.run_module("vaezoo", run_name="__main__")
