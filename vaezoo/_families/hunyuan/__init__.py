"""The autoencoder of HunyuanVideo 1."""
