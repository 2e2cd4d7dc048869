"""What a sweep tries, and how one trial goes."""
