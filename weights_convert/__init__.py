"""The `vaezoo-convert` command: convert, inspect and verify checkpoints. It uses vaezoo's public API only."""
