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
            filters: ["!^_", "!^(plan|measure|after_next_update|statistics|options|intervals|terms_at|text|terms_text|from_text|check_stored|extra_repr)$"]
markdown_extensions: [tables, fenced_code]
nav:
  - index.md
  - numpy.md
  - torch.md
  - gpu.md
  - keras.md
  - jax.md
  - sklearn.md
  - regressor.md
  - uncertainty.md
  - selection.md
  - sensitivity.md
  - polynomial.md
  - dask.md
  - terms.md
  - interfaces.md
  - moving.md
  - modes.md
  - formats.md
  - examples/index.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/cpu.md
      - benchmarks/gpu.md
  - api.md
  - architecture.md
