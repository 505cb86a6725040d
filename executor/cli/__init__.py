"""The `executor` command. It translates arguments and results, and decides nothing."""

import sys


def main() -> None:
    # Hooks call `executor classify CMD` before every command, and importing click costs more than the job.
    words = [word for word in sys.argv[1:] if word != "--json"]
    if len(words) == 2 and sys.argv[1] == "classify" and not words[1].startswith("-"):
        from executor.classify import classify_shell
        from executor.cli.verdict import print_classification
        from executor.model.errors import ExecutorError

        try:
            print_classification(classify_shell(words[1]), as_json="--json" in sys.argv)
            return
        except ExecutorError:
            pass  # the full command meets it again, and reports it

    if words[:1] == ["hook"] or (words[:1] == ["run"] and any(word.startswith("--name") for word in words)):
        from executor.cli.lean import run_lean

        if (status := run_lean(sys.argv[1:])) is not None:
            sys.exit(status)

    from executor.cli.app import run_app

    run_app()
