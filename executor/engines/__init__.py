"""The database engines. Each runs statements, counts and captures what they write, and takes that back."""
