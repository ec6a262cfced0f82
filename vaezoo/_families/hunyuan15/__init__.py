"""The causal autoencoder of HunyuanVideo 1.5."""
