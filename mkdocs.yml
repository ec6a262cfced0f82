site_name: vaezoo
strict: true
nav:
  - index.md
  - Recipes:
      - recipes/speed-up.md
      - recipes/trainers.md
      - recipes/comfyui.md
      - recipes/long-video.md
      - recipes/pixel-loss.md
      - recipes/previews.md
      - recipes/cache-latents.md
      - recipes/finetune.md
      - recipes/convert.md
      - recipes/choose.md
      - recipes/onnx.md
  - Reference:
      - models.md
      - loading.md
      - diffusers.md
      - memory.md
      - streaming.md
      - training.md
      - finetuning.md
      - precomputing.md
      - performance.md
      - backends.md
      - formats.md
      - api.md
      - architecture.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options: {show_root_heading: true, show_source: false, show_bases: false, members_order: source}
