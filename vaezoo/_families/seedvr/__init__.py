"""SeedVR's and SeedVR2's video autoencoder."""
