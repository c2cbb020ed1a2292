site_name: o2bjax
site_description: Stochastic optimisation in JAX by online-to-batch conversion

theme:
  name: readthedocs

nav:
  - Where to start: index.md
  - Tutorial: tutorial.md
  - Concepts and guarantees: guarantees.md
  - Choosing a method: choosing-a-method.md
  - Running a method: running.md
  - Comparing methods: comparing.md
  - Online play and games: games.md
  - Training networks with Optax: optax.md
  - Solving and certifying: solving.md
  - Linear models: linear-models.md
  - From a table to a model: tables.md
  - Command line: command-line.md
  - Data files: data-files.md
  - Long runs and streams: long-runs.md
  - Several devices and hosts: distributed.md
  - Extending: extending.md
  - Stored formats: stored-formats.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API reference: api.md

exclude_docs: signatures.py

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/signatures.py]
            heading_level: 3
            filters: public
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
