"""Where a trip is heading: the gated cell with a head on the destination."""
