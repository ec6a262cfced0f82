"""The causal autoencoder of CogVideoX."""
