"""`executor shell`: an interactive shell, or one whole program, on a terminal inside the sandbox."""
