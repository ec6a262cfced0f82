site_name: vaezoo
strict: true
nav:
  - index.md
  - models.md
  - loading.md
  - training.md
  - streaming.md
  - memory.md
  - performance.md
  - diffusers.md
  - precomputing.md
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
