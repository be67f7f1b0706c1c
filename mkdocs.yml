site_name: expkit
site_description: TensorFlow experiments, and whole papers of them, from gin files
hooks: [tools/site.py]

theme:
  name: material
  font: false  # Or every page would fetch fonts from Google.
  features: [content.code.copy, navigation.footer, search.highlight]
extra_css: [site.css]

plugins:
  - search:
      separator: '[\s\-./=`]+'  # So that a search for ema_decay finds Experiment.ema_decay.

markdown_extensions:
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc: {permalink: true}

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Runs: [configs.md, runs.md, changes.md]
  - Data: [images.md, tables.md, data.md]
  - Methods: [classification.md, fine-tuning.md, simclr.md, mt3.md, medical.md, restoration.md]
  - Your own model: [keras.md, own-task.md, methods.md, notebooks.md]
  - Studies: [studies.md, jobs.md, trackers.md]
  - Results: [scores.md, predictions.md, report.md]
  - Hardware: [gpus.md, cluster.md, dask.md]
  - Sharing: [export.md, sharing.md, secrets.md]
  - Reference:
      [settings.md, components.md, hooks.md, api.md, run-directory.md, simclr-flags.md, measurements.md, changelog.md,
       architecture.md]
