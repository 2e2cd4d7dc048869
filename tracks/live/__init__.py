"""Fixes as they arrive, turned into the visits that `summarise` would make of them.

- In and out: `channels` (JSON lines and MQTT), `messages`, `hourly_files`.
- `stream` gives each live track a slot, and lists the stages. `clock` keeps the stream's time.
- The stages are in `cleaning`, `joining` and `cutting`. Each calls the code of its namesake in
  `tracks/stages`, and holds back the few fixes that later ones may still affect (`state`).
"""
