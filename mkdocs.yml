site_name: Covey
site_dir: build/site
strict: true
hooks: [docs/site.py]
exclude_docs: |
  /site.py
  __pycache__/

theme:
  name: readthedocs
  highlightjs: false  # or each page would fetch a script from elsewhere

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options:
              warn_missing_types: false
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
            filters:  # the second names the members through which Covey's own parts use an option
              - "!^_"
              - "!^(deviations|fewest|finish|from_value|of|partial|python_int|to_value|total|weighted|wraps)$"

nav:
  - Covey: index.md
  - Start here: [start.md, flower.md, torchrun.md, vertex-sagemaker.md, commands.md]
  - Federated learning:
      - apps.md
      - frameworks.md
      - running.md
      - resume.md
      - tracking.md
      - strategies.md
      - extending.md
      - privacy.md
      - partitions.md
      - tables.md
      - analytics.md
  - Other training: [elastic.md, trainers.md, sharded.md, parallelize.md, embeddings.md, launch.md, jobs.md, runtimes.md]
  - On real machines: [deploy.md, dashboard.md, devices.md, device-protocol.md, scaling.md, security.md]
  - About Covey: [api.md, performance.md, reliability.md, architecture.md, CHANGELOG.md, CONTRIBUTING.md]
