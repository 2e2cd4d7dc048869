"""The trajectory encoder, its trainers and its task classifier."""
