"""SQL as a provider of the one lifecycle."""
