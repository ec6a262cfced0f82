"""The KL autoencoder of Stable Diffusion, SDXL, SD3, FLUX.1 and FLUX.2."""
