"""Computes on the weights of another program's autoencoder. That program is the host."""
