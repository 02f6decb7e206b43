site_name: fitvision
strict: true
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [style.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [estimators]
          options:
            docstring_style: numpy
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: [scripts/filled_docstrings.py]
            inherited_members: true
            filters: ["!^_"]
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list
nav:
  - Getting started:
      - index.md
      - install.md
      - tutorial.md
  - Tasks:
      - classification.md
      - objects.md
      - oriented.md
      - published.md
      - semantic.md
      - reidentification.md
      - anomalies.md
  - How to:
      - how-to/choosing-a-model.md
      - how-to/fine-tuning.md
      - how-to/few-labels.md
      - how-to/pre-labelling.md
      - how-to/unlabelled-images.md
      - how-to/class-imbalance.md
      - how-to/threshold.md
      - how-to/calibration.md
      - how-to/cross-validation.md
      - how-to/experiments.md
      - how-to/tabular.md
      - tiling.md
      - maps.md
      - speed.md
      - deployment.md
      - troubleshooting.md
  - User guide:
      - datasets.md
      - formats.md
      - data.md
      - labels.md
      - training.md
      - plan.md
      - evaluation.md
      - audit.md
      - search.md
      - saving.md
      - video.md
      - tracking.md
      - cli.md
      - devices.md
  - Moving over:
      - yolo.md
      - basic_model.md
  - API reference:
      - api/index.md
      - api/classifier.md
      - api/regressor.md
      - api/detector.md
      - api/segmenter.md
      - api/pose_estimator.md
      - api/oriented_detector.md
      - api/semantic_segmenter.md
      - api/reidentifier.md
      - api/anomaly_detector.md
      - api/embedder.md
      - api/instances.md
      - api/callback.md
      - api/yolo.md
      - api/functions.md
      - api/datasets.md
      - api/metrics.md
      - api/inspection.md
      - api/annotation.md
      - api/tracking.md
      - api/plotting.md
      - api/model_selection.md
      - api/callbacks.md
      - api/checkpoint.md
      - api/pose.md
      - api/basic_model.md
  - Project:
      - benchmarks.md
      - contributing.md
      - architecture.md
      - credits.md
