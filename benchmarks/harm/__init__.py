"""Real harms and ordinary tasks, run through each executor. docs/harm-benchmark.md has the method."""
