"""The deep compression autoencoder (DC-AE) of SANA."""
