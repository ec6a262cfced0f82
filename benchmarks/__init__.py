"""vaezoo beside diffusers: `python -m benchmarks --help`."""
