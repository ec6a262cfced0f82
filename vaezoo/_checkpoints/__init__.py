"""Reading and writing checkpoints: containers, names and shapes. No code from a file ever runs."""
