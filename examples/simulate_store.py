"""Write a simulated store's raw tracks: python examples/simulate_store.py tracks.parquet"""

import sys

import pyarrow.parquet as pq

from wayfold.envs.store import simulate_store

pq.write_table(simulate_store(), sys.argv[1])
