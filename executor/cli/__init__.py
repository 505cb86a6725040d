"""The `executor` command. It translates arguments and results, and decides nothing."""


def main() -> None:
    from executor.cli.app import run_app

    run_app()
