"""What is computed. A family is a folder with three files:

- `model.py`: its config as a frozen dataclass, and its network, with diffusers' parameter names.
- `checkpoint.py`: `FAMILY`, which has its layouts, its recogniser, and how its sizes are read from shapes.
- `records.py`: `RECORDS`, its published checkpoints. That is plain data, so that listing them imports no torch.
"""

import pkgutil

FOLDERS = tuple(found.name for found in pkgutil.iter_modules(__path__) if found.ispkg)
