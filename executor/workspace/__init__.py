"""The user's project as the host sees it: what to hide, what to record, what to guard."""
