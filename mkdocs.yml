site_name: fusemoe-kernels
site_dir: build/site
strict: true
theme: readthedocs
use_directory_urls: false # so that build/site/index.html opens without a server
validation:
  omitted_files: warn
  anchors: warn

nav:
  - index.md
  - Speed up a model: [accelerate.md, migrating.md]
  - Build with the layers: [layers.md, operations.md, monitoring.md, distributed.md, export.md]
  - Train on a table: [training.md, data.md]
  - Under the hood: [performance.md, hardware.md, kernels.md]
  - Reference:
      - Operations: reference/operations.md
      - fk.nn: reference/nn.md
      - fk.training: reference/training.md
      - fk.data: reference/data.md
      - fk.monitor: reference/monitor.md
      - fk.distributed: reference/distributed.md
      - fk.compat: reference/compat.md

markdown_extensions: [tables, fenced_code]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false
            show_bases: false
            line_length: 90
