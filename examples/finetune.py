"""`vaezoo finetune` with the pixel loss alone, so that nothing is downloaded. It takes the same arguments.

python examples/finetune.py MODEL DATA OUT
torchrun --nproc-per-node 8 examples/finetune.py MODEL DATA OUT
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv[1:1] = ["finetune", "--perceptual=none"]
    runpy.run_module("vaezoo", run_name="__main__")
