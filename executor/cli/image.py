"""`executor image`: build the default image ahead of its first use, or adapt another."""

import contextlib
import json

import click

from executor.cli.console import showing_progress
from executor.cli.options import json_option
from executor.model.text import printable


@click.group("image")
def image_command() -> None:
    """Build images for the Docker runtime."""


@image_command.command("build")
@click.option("--from", "source", metavar="IMAGE", help="Adapt this image instead of building the default.")
@click.option("--tag", metavar="NAME", help="The adapted image's name.")
@click.option("--rebuild", is_flag=True, help="Build the default image again, even if the engine has it.")
@json_option
def build(source: str | None, tag: str | None, rebuild: bool, as_json: bool) -> None:
    """Build the default image, or make one of yours fit to be a sandbox."""
    from executor.runtimes import images
    from executor.runtimes.engine import connect

    if tag and source is None:
        raise click.UsageError("--tag names an adapted image, so it needs --from.")
    left_out: tuple[str, ...] = ()
    with contextlib.closing(connect()) as api, showing_progress() as progress:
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
