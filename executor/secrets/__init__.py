"""What counts as a secret, and how one is taken out of text."""
