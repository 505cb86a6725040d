"""The variables and files that lead each package manager to the indexes of a grant."""

from collections.abc import Iterable

from executor.policy.network import CONDA_CHANNEL, GO_PROXY, NPM_REGISTRY, PYTHON_INDEX
from executor.proxy.credentials import PLACEHOLDER
from executor.proxy.routes import PackageIndex, Route

# uv's own default. To name it would outrank the index in a project's pyproject.toml.
_PUBLIC_PYTHON_INDEX = "https://pypi.org/simple"


class ClientSettings:
    """`own` are the user's indexes among `routes`. Those that the policy lists stand in for them, scopes aside."""

    def __init__(self, routes: Iterable[Route], own: dict[Route, PackageIndex]) -> None:
        self._routes = list(routes)
        self._own = own

    def _listed(self, preset: str) -> list[str]:
        listed = (route.host for route in self._routes if route not in self._own)
        return [host.url for host in listed if host.preset == preset and "*" not in host.url]

    def _theirs(self, preset: str) -> list[PackageIndex]:
        return [index for route, index in self._own.items() if route.host.preset == preset]

    def _indexes(self, preset: str) -> list[PackageIndex]:
        listed = [PackageIndex(url, number == 0) for number, url in enumerate(self._listed(preset))]
        theirs = (index for index in self._theirs(preset) if index.is_shared)
        return listed + [index for index in theirs if index.scope or not listed]

    def _python_variables(self) -> dict[str, str]:
        indexes, variables = self._indexes(PYTHON_INDEX), {}
        has_own_uv = not all(index.is_shared for index in self._theirs(PYTHON_INDEX))
        leads_uv = bool(self._listed(PYTHON_INDEX)) or not has_own_uv
        if main := " ".join(index.url for index in indexes if index.is_main):
            variables["PIP_INDEX_URL"] = main
            if leads_uv and main != _PUBLIC_PYTHON_INDEX:
                variables["UV_DEFAULT_INDEX"] = main
        if extra := " ".join(index.url for index in indexes if not index.is_main):
            variables["PIP_EXTRA_INDEX_URL"] = extra
            if leads_uv:
                variables["UV_INDEX"] = extra
        # pip passes over an index on plain HTTP unless told otherwise.
        if plain := [index.url.split("/")[2] for index in indexes if index.url.startswith("http:")]:
            variables["PIP_TRUSTED_HOST"] = " ".join(plain)
        return variables

    def variables(self) -> dict[str, str]:
        variables = self._python_variables()
        for index in self._own.values():
            if index.variable:
                is_cargo = index.variable.startswith("CARGO")
                variables[index.variable] = f"sparse+{index.url}/" if is_cargo else index.url
        if registries := self._listed(NPM_REGISTRY):
            variables |= dict.fromkeys(("YARN_REGISTRY", "YARN_NPM_REGISTRY_SERVER"), registries[0])
        if proxies := self._listed(GO_PROXY):
            variables["GOPROXY"] = ",".join(proxies)
        if channels := self._listed(CONDA_CHANNEL):
            variables["CONDA_CHANNELS"] = ",".join(channels)
        return variables

    def npmrc(self) -> bytes:
        """A file rather than variables, so that a project's own .npmrc outranks it as usual."""
        indexes, lines = self._indexes(NPM_REGISTRY), []
        for index in indexes:
            if index.scope:
                lines.append(f"{index.scope}:registry={index.url}/\n")
            elif index.is_main:
                lines.append(f"registry={index.url}/\n")
        # npm does not publish without a token of its own.
        lines += [f"{index.url.partition(':')[2]}/:_authToken={PLACEHOLDER}\n" for index in indexes]
        return "".join(lines).encode()
