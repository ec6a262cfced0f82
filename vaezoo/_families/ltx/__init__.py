"""The autoencoders of LTX-Video and LTX-2, which are one network with two ways of writing its config."""
