"""The one lifecycle that every action goes through."""
