"""In what order a pass runs: one plan, one loop over chunks, and its reverse. See docs/architecture.md."""
