"""Sandboxes for other processes: the HTTP service, its client, the MCP server and the coding agents' hooks.

`client` and `agents` load before each of an agent's commands, so they import next to nothing.
"""
