"""The threshold on what may be shared, private releases, and the attacks that `audit` makes.

`gate` has the threshold. For a release, read `mechanism` first, and then `private_tracks` and
`curator`, which are its only access to the real data.
"""
