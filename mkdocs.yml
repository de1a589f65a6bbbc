site_name: wsi-engine
site_description: Batch inference on whole-slide images. For research, not diagnosis.
site_dir: .cache/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.snippets: {check_paths: true}
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {heading_level: 3, members_order: source, show_root_heading: true, show_source: false}
nav:
  - Start:
      - index.md
      - tutorial.md
      - tutorial-cohort.md
      - glossary.md
  - Run:
      - running.md
      - slides.md
      - remote.md
      - tissue.md
      - quality.md
      - stain.md
      - batches.md
      - flows.md
      - deploy.md
      - gpu.md
  - Read the results:
      - results.md
      - reports.md
      - review.md
      - qupath.md
      - python.md
  - Models:
      - models.md
      - own-models.md
      - embeddings.md
      - adapting.md
      - slide-labels.md
      - training.md
      - evaluation.md
  - Reference:
      - api.md
      - performance.md
      - development.md
      - changelog.md
