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
  - index.md
  - Moving over: [converting.md, from-lightning.md, from-accelerate.md]
  - The loop: [step.md, loops.md, data.md, randomness.md, collectives.md, checkpoints.md, pretrained-weights.md, finetuning.md, logging.md]
  - Scaling up: [strategies.md, mesh.md, experts.md, estimate.md, devices.md, launching.md, clusters.md, tpu.md, horovod.md, report.md, performance.md]
  - Reference: [api.md, extending.md, errors.md, checkpoint-format.md, architecture.md]
