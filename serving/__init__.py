"""An owner's server for one expert, and the learner's connection to it. Neither needs Ray.

The transport is a WebSocket over TLS, from aiohttp. One connection is one session: a process on the
owner's machine, with its own copy of the expert and the environment.

Both sides use `invitations.py` and `messages.py`. On the owner's side, `server.py` admits learners
and lets replies leave, `server_folder.py` keeps the key and the log, and `session.py` answers the
requests. On the learner's side is `connection.py`.
"""
