"""Exact passes in bands of rows: record a network as a graph (`graph`), then run it (`schedule`). It knows no layer."""
