"""MySQL and MariaDB: enforced reads and previews. No write is captured, so each one asks."""
