"""The broker: the HTTP proxy on the host that is a sandbox's only way out."""
