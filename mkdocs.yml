site_name: keras-capsnet
site_dir: build/site
use_directory_urls: false
theme:
  name: mkdocs
  highlightjs: false
  navigation_depth: 3

nav:
  - Home: index.md
  - Keras API:
      - Models: models.md
      - Regression: regression.md
      - Detection: detection.md
      - Pose: pose.md
      - Calibration: calibration.md
      - Layers: layers.md
      - Routing: routing.md
      - Custom routing: own_routing.md
      - Explanations: explain.md
  - Workflow:
      - Data: data.md
      - Annotations and templates: annotations.md
      - Commands: commands.md
      - Comparing: compare.md
      - Tuning: tuning.md
      - Serving: serving.md
  - Measurements:
      - Accuracy: results.md
      - Speed: speed.md
  - Reference:
      - API reference: reference.md
      - Changelog: repository/CHANGELOG.md
      - Architecture: architecture.md
      - Contributing: contributing.md
not_in_nav: /repository/
exclude_docs: |
  /hooks.py
  __pycache__/

hooks:
  - docs/hooks.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # parse the source, so that the build does not import TensorFlow
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
