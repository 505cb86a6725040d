"""What every kind of action shares: the session, the lifecycle, approvals and recording."""
