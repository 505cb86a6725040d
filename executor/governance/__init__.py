"""Plan, dry run, gate and run as separate stages, and the workflows that go through them."""
