"""`executor image`: build the default image ahead of its first use, or adapt another."""

import contextlib
import json
from typing import TYPE_CHECKING, Any

import click

from executor.cli.console import showing_progress
from executor.cli.options import json_option
from executor.model.errors import ImageError
from executor.model.spec import Progress
from executor.model.text import printable

if TYPE_CHECKING:
    import docker


@click.group("image")
def image_command() -> None:
    """Build images for the Docker runtime."""


def _prepare_project_image(
    api: "docker.APIClient", progress: Progress
) -> tuple[str, dict[str, Any], tuple[str, ...]]:
    from executor.runtimes import images
    from executor.workspace import devcontainer
    from executor.workspace.root import resolve_workspace

    workspace = resolve_workspace(".")
    project = devcontainer.read_project_image(workspace)
    if project is None:
        raise ImageError(f"{workspace} has no .devcontainer/devcontainer.json or .devcontainer.json.")
    image = images.fetch(api, project.name, progress)
    if left_out := images.must_leave_out(image):
        image, _ = images.adapt_image(api, project.name, images.adapted_tag(project.name), progress)
    devcontainer.accept(workspace, project.name)
    return project.name, image, left_out


@image_command.command("build")
@click.option("--from", "source", metavar="IMAGE", help="Adapt this image instead of building the default.")
@click.option(
    "--devcontainer",
    is_flag=True,
    help="Fetch and accept the image that this folder's devcontainer.json names.",
)
@click.option("--tag", metavar="NAME", help="The adapted image's name.")
@click.option("--rebuild", is_flag=True, help="Build the default image again, even if the engine has it.")
@json_option
def build(source: str | None, devcontainer: bool, tag: str | None, rebuild: bool, as_json: bool) -> None:
    """Build the default image, or make one of yours fit to be a sandbox."""
    from executor.runtimes import images
    from executor.runtimes.engine import connect

    if tag and source is None:
        raise click.UsageError("--tag names an adapted image, so it needs --from.")
    if devcontainer and (source is not None or rebuild):
        raise click.UsageError("--devcontainer goes with neither --from nor --rebuild.")
    left_out: tuple[str, ...] = ()
    with contextlib.closing(connect()) as api, showing_progress() as progress:
        if devcontainer:
            tag, image, left_out = _prepare_project_image(api, progress)
        elif source is not None:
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
