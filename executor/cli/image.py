"""`executor image`: build the default image ahead of its first use, or adapt another."""

import contextlib
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator

import click

from executor.model.text import printable

_SECONDS_BETWEEN_LOG_LINES = 5
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def build_progress() -> Iterator[Callable[[str], None]]:
    """Show a build on stderr: its first line, then one that updates in place, or a sample in a log."""
    terminal = sys.stderr.isatty()
    last_shown: float | None = None

    def show(line: str) -> None:
        nonlocal last_shown
        line = printable(line)
        if terminal and last_shown is not None:
            width = shutil.get_terminal_size().columns - 3
            click.echo(f"{_CLEAR_LINE}  {' '.join(line.split())[:width]}", nl=False, err=True)
        elif last_shown is None or time.monotonic() - last_shown > _SECONDS_BETWEEN_LOG_LINES:
            click.echo(line, err=True)
            last_shown = time.monotonic()

    try:
        yield show
    finally:
        if terminal and last_shown is not None:
            click.echo(_CLEAR_LINE, nl=False, err=True)


@click.group("image")
def image_command() -> None:
    """Build images for the Docker runtime."""


@image_command.command("build")
@click.option("--from", "source", metavar="IMAGE", help="Adapt this image instead of building the default.")
@click.option("--tag", metavar="NAME", help="The adapted image's name.")
@click.option("--rebuild", is_flag=True, help="Build the default image again, even if the engine has it.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def build(source: str | None, tag: str | None, rebuild: bool, as_json: bool) -> None:
    """Build the default image, or make one of yours fit to be a sandbox."""
    from executor.runtimes import images
    from executor.runtimes.engine import connect

    if tag and source is None:
        raise click.UsageError("--tag names an adapted image, so it needs --from.")
    left_out: tuple[str, ...] = ()
    with contextlib.closing(connect()) as api, build_progress() as progress:
        if source is not None:
            tag = tag or images.adapted_tag(source)
            image, left_out = images.adapt_image(api, source, tag, progress)
        else:
            tag = images.default_tag()
            image = (
                images.rebuild_default(api, progress) if rebuild else images.ensure_image(api, None, progress)
            )
    if as_json:
        click.echo(json.dumps({"image": tag, "id": image["Id"], "size": image["Size"], "left_out": left_out}))
        return
    for item in left_out:
        click.echo(f"Left out the {printable(item)}.")
    click.echo(f"{tag} is ready ({image['Size'] / 1e6:.0f} MB).")
    if source is not None:
        click.echo(f"To use it: executor run --image {tag} 'COMMAND'")
