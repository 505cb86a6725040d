"""Which image a Docker sandbox starts: the one that was named, else the project's, else the default one."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import docker

from executor.model.errors import ImageError
from executor.model.spec import DEFAULT_IMAGE, ProjectImage
from executor.runtimes import image_python, images
from executor.runtimes.engine_traits import EngineTraits
from executor.runtimes.images import Inspected
from executor.runtimes.needs import Needs

_IMAGE_VARIABLE = re.compile(r"\$\{containerEnv:([^:${}]*)(?::([^${}]*))?\}")
# Linux starts no program with a longer one.
_MAX_VARIABLE = 100_000


class ChosenImage(NamedTuple):
    id: str
    # What commands start with. The guest has only the image's own.
    variables: Mapping[str, str]
    python: str = "python3"

    @classmethod
    def of(cls, image: Inspected, added: Mapping[str, str] | None = None) -> "ChosenImage":
        own = images.variables_of(image)
        filled = {
            name: _IMAGE_VARIABLE.sub(lambda found: own.get(found[1], found[2] or ""), value)
            for name, value in (added or {}).items()
        }
        usable = {name: value for name, value in filled.items() if len(value.encode()) < _MAX_VARIABLE}
        python = image_python.guest_python(image)
        if python != "python3" and "PATH" in usable:
            usable["PATH"] += f":{image_python.FOLDER}/bin"
        return cls(image["Id"], {**own, **usable}, python)


def choose_image(api: docker.APIClient, needs: Needs, traits: EngineTraits) -> ChosenImage:
    """Never pulls an image that a workspace names."""
    if needs.image == DEFAULT_IMAGE:
        return ChosenImage.of(images.ensure_image(api, None, needs.progress))
    if needs.image is not None:
        image = images.ensure_image(api, needs.image, needs.progress)
        return ChosenImage.of(image_python.with_python(api, image, traits, needs.progress))
    if needs.devcontainer and (project := needs.devcontainer.image()):
        try:
            image = image_python.with_python(api, _find(api, project), traits, needs.progress)
            return ChosenImage.of(image, project.variables)
        except ImageError as error:
            needs.devcontainer.pass_over(str(error))
    return ChosenImage.of(images.ensure_image(api, None, needs.progress))


def _find(api: docker.APIClient, project: ProjectImage) -> Inspected:
    image, problem = images.find(api, project.name), "the engine does not have"
    if image and (unfit := images.must_leave_out(image)):
        image, problem = images.find(api, images.adapted_tag(project.name)), f"has the {unfit[0]}"
    if image is None:
        raise ImageError(
            f"{project.file} names {project.name}, which {problem}. "
            "To use it, run: executor image build --devcontainer"
        )
    return image
