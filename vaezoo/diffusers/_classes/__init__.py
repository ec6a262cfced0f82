"""One file for each family: what differs between diffusers' classes is their tiling attributes and a few signatures."""
