"""Fetching the projects' source archives, and making registries of Debian's copies of their dependencies."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.projects.catalog import Project

_LIBRARY = re.compile(r"librust-.*|golang-.*-dev|lib.*-java|junit[45]?")
_PLUGINS = ("compiler", "resources", "jar", "surefire")


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return done.stdout


class Sources:
    """All is kept in `folder`, and nothing is installed on the machine."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.debian = folder / "debian"

    def _apt(self, program: str, *arguments: str, cwd: Path | None = None) -> str:
        apt = self.folder / "apt"
        places = {
            "Etc::SourceList": "none",
            "Etc::SourceParts": "sources",
            "State::Lists": "lists",
            "Cache": "cache",
        }
        options = [f"-oDir::{name}={apt / place}" for name, place in places.items()]
        if not (apt / "sources/debian.sources").exists():
            for name in ("sources", "lists/partial", "cache/archives/partial"):
                (apt / name).mkdir(parents=True, exist_ok=True)
            own = Path("/etc/apt/sources.list.d/debian.sources").read_text()
            (apt / "sources/debian.sources").write_text(re.sub(r"(?m)^Types:.*", "Types: deb deb-src", own))
            _run("apt-get", *options, "update")
        return _run(program, *options, *arguments, cwd=cwd)

    def fetch(self, project: Project) -> Path:
        top = self.folder / "projects" / project.archive
        if not (top / "ready").exists():
            shutil.rmtree(top, ignore_errors=True)
            top.mkdir(parents=True)
            if project.toolchain == "uv":
                name = project.archive.partition("==")[0]
                pip = ("tool", "run", "-q", "pip", "download", "-q", "--no-deps", "--no-binary", name)
                _run(Path(sys.executable).with_name("uv"), *pip, project.archive, cwd=top)
            elif project.toolchain in ("npm", "pnpm"):
                _run("npm", "pack", project.archive, cwd=top)
            else:
                self._apt("apt-get", "source", "--download-only", project.archive, cwd=top)
                self._unpack_libraries(project.extra.split())
            archives = [
                path for path in top.iterdir() if tarfile.is_tarfile(path) and ".debian." not in path.name
            ]
            with tarfile.open(archives[0]) as archive:
                archive.extractall(top / "source", filter="data")
            (top / "ready").touch()
        (source,) = (top / "source").iterdir()
        return source / project.extra if project.toolchain == "npm" else source

    def _unpack_libraries(self, packages: list[str]) -> None:
        if not packages:
            return
        others = (
            f"--no-{kind}"
            for kind in ("recommends", "suggests", "conflicts", "breaks", "replaces", "enhances")
        )
        listing = self._apt("apt-cache", "depends", "--recurse", *others, *packages)
        (downloads := self.folder / "debs").mkdir(exist_ok=True)
        before = set(downloads.iterdir())
        self._apt("apt-get", "download", *filter(_LIBRARY.fullmatch, listing.splitlines()), cwd=downloads)
        for package in set(downloads.iterdir()) - before:
            _run("dpkg-deb", "--extract", package, self.debian)

    def crates(self, site: Path, url: str) -> None:
        """A sparse registry."""
        site.mkdir(parents=True)
        (site / "config.json").write_text(json.dumps({"dl": f"{url}/files/{{crate}}-{{version}}.crate"}))
        (site / "files").mkdir()
        for source in self.debian.glob("usr/share/cargo/registry/*"):
            manifest = tomllib.loads((source / "Cargo.toml").read_text())
            name, version = manifest["package"]["name"], manifest["package"]["version"]
            with tarfile.open(crate := site / f"files/{name}-{version}.crate", "w:gz") as archive:
                archive.add(source, f"{name}-{version}")
            needs = [
                {
                    "name": each,
                    "req": how["version"],
                    "features": how.get("features", []),
                    "optional": how.get("optional", False),
                    "default_features": how.get("default-features", True),
                    "target": target,
                    "package": how.get("package"),
                }
                for target, table in {None: manifest, **manifest.get("target", {})}.items()
                for each, how in table.get("dependencies", {}).items()
            ]
            entry = {"name": name, "vers": version, "deps": needs, "features": manifest.get("features", {})}
            entry["cksum"] = hashlib.sha256(crate.read_bytes()).hexdigest()
            index = site / (f"{name[:2]}/{name[2:4]}" if len(name) > 3 else f"3/{name[0]}") / name
            index.parent.mkdir(parents=True, exist_ok=True)
            with index.open("a") as file:
                print(json.dumps(entry), file=file)

    def modules(self, site: Path, project: Path) -> None:
        """A module proxy. Debian's copy of a module stands in for the version that is asked for, so go.sum goes."""
        (project / "go.sum").unlink(missing_ok=True)
        for module, version in re.findall(r"(\S+\.\S+) (v\S+)", (project / "go.mod").read_text()):
            source = self.debian / "usr/share/gocode/src" / module
            (folder := site / module / "@v").mkdir(parents=True, exist_ok=True)
            (folder / f"{version}.info").write_text(json.dumps({"Version": version}))
            shutil.copy(source / "go.mod", folder / f"{version}.mod")
            with zipfile.ZipFile(folder / f"{version}.zip", "w") as archive:
                for path in filter(Path.is_file, source.rglob("*")):
                    archive.write(path, f"{module}@{version}/{path.relative_to(source)}")

    @property
    def maven_repository(self) -> Path:
        return self.debian / "usr/share/maven-repo"

    def fit_pom(self, project: Path) -> None:
        """Debian has one version of each plugin and library, and no parent POM. The code and tests stay as they are."""
        old = ElementTree.parse(project / "pom.xml").getroot()
        plugins = ""
        for name in (f"maven-{name}-plugin" for name in _PLUGINS):
            jars = (self.maven_repository / "org/apache/maven/plugins" / name).glob("*/*.jar")
            version = next(jars).parent.name
            plugins += f"<plugin><artifactId>{name}</artifactId><version>{version}</version></plugin>"
        (project / "pom.xml").write_text(
            f"<project><modelVersion>4.0.0</modelVersion><groupId>benchmark</groupId>"
            f"<artifactId>{old.findtext('{*}artifactId')}</artifactId><version>1</version><properties>"
            "<maven.compiler.source>8</maven.compiler.source><maven.compiler.target>8</maven.compiler.target>"
            "<project.build.sourceEncoding>UTF-8</project.build.sourceEncoding></properties><dependencies><dependency>"
            "<groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version><scope>test</scope>"
            f"</dependency></dependencies><build><plugins>{plugins}</plugins></build></project>"
        )
