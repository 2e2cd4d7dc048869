"""The ways of learning a policy on an encoder, one file each."""
