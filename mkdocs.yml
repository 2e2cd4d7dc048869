site_name: wayfold
site_description: Find the hidden state in trajectories without collecting what is private.
site_dir: build/site
use_directory_urls: false  # Only the search then needs a server.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from the internet.
  titles_only: false
  navigation_depth: 2
extra_css: [site.css]
markdown_extensions: [tables, fenced_code]
hooks: [scripts/site_pages.py]

nav:
  - Home: index.md
  - Tutorials:
      - From an environment to an agent: rewards-tutorial.md
      - From a store's export to its answers: store-tutorial.md
  - How to learn from rewards:
      - Train and compare: rewards.md
      - Learn from rewards alone: memory.md
      - Write an expert: experts.md
      - Train on images: images.md
      - Choose a policy: policies.md
      - Sweep the settings: sweeps.md
      - Work with three owners: owners-tutorial.md
      - Serve an expert: serving.md
  - How to study movement:
      - Turn tracks into visits: tracks.md
      - Describe a site: describe.md
      - Find patterns and next places: movement.md
      - Label journeys: journeys.md
      - Count flows, arrivals and changes: store.md
      - Watch a store live: live-tutorial.md
      - Read a live stream: live.md
      - Predict destinations: destinations.md
      - Publish with a guarantee: release.md
  - How to run jobs:
      - Stop and resume: runs.md
      - Use a cluster: cluster.md
  - Reference:
      - Commands: commands.md
      - Python: python.md
      - Glossary: glossary.md
      - Upgrade steps: changelog.md
  - Methods:
      - The encoder and the policy: encoder.md
      - The movement model: phmm.md
      - Privacy: privacy.md
      - The code: architecture.md
  - Benchmarks: benchmarks.md
