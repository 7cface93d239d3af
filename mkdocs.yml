site_name: jaxfused
site_description: Fused GPU kernels for what XLA does badly in a transformer

nav:
  - index.md
  - Using it:
      - adopting.md
      - fuse.md
      - recipes.md
      - layers.md
      - meshes.md
  - Reference:
      - api.md
      - what-runs-where.md
      - numerics.md
      - benchmarks.md
      - results.md
  - Developing it:
      - design.md
      - contributing.md
      - adding-a-row-op.md
      - adding-a-matrix-op.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_section_style: list

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
