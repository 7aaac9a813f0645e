# Zensical's settings. scripts/manual.py turns `sections` into the navigation, and runs the build.
site_name: anyloader
docs_dir: source
use_directory_urls: false  # So that the pages also open from a disk.

# The pages of docs/, as patterns without ".md". A page that is not listed appears under "More".
sections:
  Getting started: [tutorial, migration, glossary]
  Jobs: [classification, clip, captioning, detection, video-classification, conversations, diffusion]
  Data: [sources, images, tables, shards, records, video, text, transforms, recipes, mixing, builders]
  Training: [loaders, distributed, ray, trainers, trainers/*, faults]
  Speed and tools: [speed, packing, jobs, caches, cli]
  API reference: [reference]
  Design: [promises, extending, architecture]
  More: ["**/*"]

theme:
  font: false  # The reader's own fonts, and none from another site.
  features: [content.code.copy, navigation.footer, search.highlight]

markdown_extensions:
  - admonition
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [source]
          options:
            docstring_options:
              returns_multiple_items: false
              warn_missing_types: false
              warn_unknown_params: false  # The tests check the arguments, also those in **options.
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_object_full_path: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
