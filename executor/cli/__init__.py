"""The `executor` command. It translates arguments and results, and decides nothing."""

import sys


def main() -> None:
    # Hooks call `executor classify CMD` before every command, and importing click costs more than the job.
    words = [word for word in sys.argv[1:] if word != "--json"]
    if len(words) == 2 and sys.argv[1] == "classify" and not words[1].startswith("-"):
        from executor.classify import classify_shell
        from executor.cli.classification import print_classification
        from executor.model.errors import ExecutorError

        try:
            print_classification(classify_shell(words[1]), as_json="--json" in sys.argv)
            return
        except ExecutorError:
            pass  # the full command meets it again, and reports it

    if words[:1] == ["hook"] or (words[:1] == ["run"] and any(word.startswith("--name") for word in words)):
        from executor.cli.fast_path import try_fast_path

        if (status := try_fast_path(sys.argv[1:])) is not None:
            sys.exit(status)

    import atexit
    import gc

    # Most of a short run is importing, which makes many objects and no garbage. Nor need any be collected at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)

    from executor.cli.app import run_app

    run_app()
