# `make docs` builds the manual into site/. docs/_site/hooks.py adds the pages that are generated.
site_name: trl_marl
site_description: Multi-agent reinforcement learning on TorchRL
strict: true
use_directory_urls: false  # So that the pages also open as files.
exclude_docs: |
  _site/*.py
  __pycache__/
hooks: [docs/_site/hooks.py]
watch: [README.md, CONTRIBUTING.md, examples, trl_marl/config]
extra_css: [_site/style.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Web fonts would come from another host.
  features: [navigation.tabs, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.betterem
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_signature_annotations: true
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            inherited_members: [masked_mean, update, add_hook, set_progress, observe]
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}

nav:
  - Home:
      - Overview: index.md
      - Contents: contents.md
      - From BenchMARL, HARL or EPyMARL: other-libraries.md
      - Upgrading: upgrading.md
      - Contributing: contributing.md
  - Tutorials:
      - 1. A first result: quick-start.md
      - 2. Your own scenario: vmas.md
      - 3. Your own method: own-method.md
      - 4. A paper's table: study.md
  - How-to:
      - Train from Python: python.md
      - Bring an environment: environments.md
      - Evaluate: evaluation.md
      - Sweep and report: experiments.md
      - Tune: tuning.md
      - Train opposed teams: competition.md
      - Write a network: networks.md
      - Write a recipe: recipes.md
      - Compose with TorchRL: composing.md
      - Deploy a policy: deployment.md
      - Use a GPU: gpu.md
      - Use several devices: distributed.md
      - Use a cluster: cluster.md
  - Reference:
      - Terms: terms.md
      - Commands and settings: configuration.md
      - Every setting: settings.md
      - Runs: runs.md
      - Algorithms:
          - All algorithms: algorithms.md
          - On-policy: on-policy.md
          - MAT: mat.md
          - Off-policy actor-critic: off-policy.md
          - Q-learning: q-learning.md
          - PQN: pqn.md
          - Replay: replay.md
      - Models: models.md
      - Tasks:
          - VMAS tasks: vmas-tasks.md
          - Games: games.md
      - Fast paths:
          - Compiling: compiling.md
          - The VMAS compiler: vmas-compiler.md
          - Resets in VMAS: vmas-resets.md
      - Architecture: architecture.md
      - Python API:
          - Public names: api.md
          - trl_marl: api/trl_marl.md
          - errors: api/trl_marl.errors.md
          - team: api/trl_marl.team.md
          - modules: api/trl_marl.modules.md
          - losses: api/trl_marl.losses.md
          - learners: api/trl_marl.learners.md
          - data: api/trl_marl.data.md
          - config: api/trl_marl.config.md
          - build: api/trl_marl.build.md
          - experiments: api/trl_marl.experiments.md
          - cli: api/trl_marl.cli.md
      - Examples:
          - attention_ppo.py: examples/attention_ppo.md
          - curriculum.py: examples/curriculum.md
  - Measurements:
      - Learning: results.md
      - Benchmarks and published results: published.md
      - Speed: performance.md
