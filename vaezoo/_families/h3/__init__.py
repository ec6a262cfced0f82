"""MiniMax H3's video autoencoder, and its two variants for pictures."""
