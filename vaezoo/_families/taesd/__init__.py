"""TAESD: tiny autoencoders that work in the normalised latent space of a large sibling."""
