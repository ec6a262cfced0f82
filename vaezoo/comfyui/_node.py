"""The node as ComfyUI lists it."""

from typing import Any

from ._swap import swap


class Vaezoo:
    CATEGORY, FUNCTION, RETURN_TYPES = "latent", "run", ("VAE",)
    DESCRIPTION = "Encodes and decodes through vaezoo: the untiled result, within the memory that is free."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "The most working memory for encoding and decoding, in GiB. 0 uses what is free."
        ceiling = ("FLOAT", {"default": 0.0, "min": 0.0, "max": 1024.0, "step": 0.25, "tooltip": tooltip})
        return {"required": {"vae": ("VAE",)}, "optional": {"max_memory_gib": ceiling}}

    def run(self, vae: Any, max_memory_gib: float = 0.0) -> tuple[Any]:
        return (swap(vae, int(max_memory_gib * 2**30) or None),)


NODE_CLASS_MAPPINGS = {"Vaezoo": Vaezoo}
NODE_DISPLAY_NAME_MAPPINGS = {"Vaezoo": "VAE through vaezoo"}
