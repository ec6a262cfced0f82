"""In what order a pass runs: `choose_route`, then samples, chunks of frames and bands of rows. It knows no family."""
