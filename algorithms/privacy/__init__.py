"""What visits give away: attacks on position, and how few cells single a person out."""
