site_name: polycore
theme: readthedocs
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_", "!^(plan|measure|scaling|options|xp|extra_repr)$"]
markdown_extensions: [tables, fenced_code]
nav:
  - index.md
  - numpy.md
  - torch.md
  - keras.md
  - sklearn.md
  - regressor.md
  - dask.md
  - terms.md
  - moving.md
  - modes.md
  - formats.md
  - examples/index.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/numpy.md
      - benchmarks/torch.md
      - benchmarks/keras.md
      - benchmarks/sklearn.md
      - benchmarks/dask.md
      - benchmarks/cluster.md
      - benchmarks/conditions.md
      - benchmarks/sweep.md
      - benchmarks/gpu.md
  - api.md
  - architecture.md
