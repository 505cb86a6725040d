"""The HTTP proxy on the host that is a sandbox's only way out. `network.Network` is the entry.

Before a command runs, `predict` and `reach` work out what it needs of the policy's `route_table`, and `server`
opens a grant for that much. Each request then passes `connection`, which asks `intent` whether it writes and
`access` whether it may, and hands it to `dialing` and `forwarding`.
"""
