"""Movement data on its owner's side: reading, cleaning, and summarising into visits."""
