"""The autoencoder of Qwen-Image 2.1: Wan 2.2's network on a single frame."""
