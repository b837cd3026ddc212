site_name: fabric
site_description: Run your own PyTorch loop on CPU, CUDA or TPU, in one process or many.
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
nav:
  - Home: index.md
  - Guide:
      - guide/converting.md
      - guide/step.md
      - guide/data.md
      - guide/checkpoints.md
      - guide/launching.md
      - guide/scaling.md
      - guide/finetuning.md
      - guide/logging.md
      - guide/recipes.md
  - Reference:
      - API:
          - reference/api/index.md
          - reference/api/step.md
          - reference/api/data.md
          - reference/api/collectives.md
          - reference/api/checkpoints.md
          - reference/api/pretrained.md
          - reference/api/strategies.md
          - reference/api/logging.md
      - reference/commands.md
      - reference/errors.md
      - reference/limits.md
      - reference/process.md
      - reference/from-lightning.md
      - reference/from-accelerate.md
      - reference/clusters.md
      - reference/devices.md
      - reference/tpu.md
      - reference/horovod.md
      - reference/extending.md
      - performance.md
  - Contributing:
      - contributing/architecture.md
      - contributing/checkpoint-format.md
