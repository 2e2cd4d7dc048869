"""The maths: arrays in, arrays out. No Ray, no files."""
