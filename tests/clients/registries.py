"""What each public registry serves, at its real URLs, for one package: greet."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile

from tests.proxy.servers import tarball


def _tar(files, mode="w:gz"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


def _zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return buffer.getvalue()


def _zstd(data):
    """A frame with one block that is not compressed."""
    return b"\x28\xb5\x2f\xfd\x00\x50" + (len(data) << 3 | 1).to_bytes(3, "little") + data


class MovedTo(str):
    pass


def site(pages):
    """An application for Server. `pages` has the content of each URL, without its scheme."""

    def application(arrival):
        page = pages.get(arrival.headers["host"] + arrival.target.replace("%2F", "%2f"))
        if isinstance(page, MovedTo):
            return 302, {"Location": f"https://{page}"}, b""
        if isinstance(page, dict):
            return 200, {"Content-Type": "application/json"}, json.dumps(page).encode()
        return (404, {}, b"") if page is None else (200, {}, page.encode() if isinstance(page, str) else page)

    return application


def crates(index="index.crates.io", files="static.crates.io/crates"):
    manifest = '[package]\nname = "greet"\nversion = "1.0.0"\n'
    crate = _tar({"greet-1.0.0/Cargo.toml": manifest, "greet-1.0.0/src/lib.rs": "pub const N: u8 = 7;"})
    release = {"name": "greet", "vers": "1.0.0", "deps": [], "features": {}}
    return {
        f"{index}/config.json": {"dl": f"https://{files}"},
        f"{index}/gr/ee/greet": {**release, "cksum": hashlib.sha256(crate).hexdigest()},
        f"{files}/greet/1.0.0/download": crate,
    }


def go_modules():
    module, at = "module example.com/greet\n", "proxy.golang.org/example.com/greet/@v"
    source = {"go.mod": module, "greet.go": "package greet\nconst N = 7\n"}
    stored = "storage.googleapis.com/proxy-golang-org-prod/1-example.com:greet-v1.0.0.zip?Signature=a%2Fb"
    return {
        f"{at}/list": "v1.0.0\n",
        f"{at}/v1.0.0.info": {"Version": "v1.0.0"},
        f"{at}/v1.0.0.mod": module,
        f"{at}/v1.0.0.zip": MovedTo(stored),
        stored.replace("%2F", "%2f"): _zip({f"example.com/greet@v1.0.0/{n}": t for n, t in source.items()}),
    }


def maven_artifacts():
    def pom(name, packaging):
        ids = f"<groupId>com.example</groupId><artifactId>{name}</artifactId><version>1</version>"
        return f"<project><modelVersion>4.0.0</modelVersion>{ids}<packaging>{packaging}</packaging></project>"

    central, stored = "repo.maven.apache.org/maven2/com/example", "plugins-artifacts.gradle.org/com.example/1"
    pages = {
        f"{central}/base/1/base-1.pom": pom("base", "pom").encode(),
        f"{central}/greet/1/greet-1.pom": pom("greet", "jar").encode(),
        f"{central}/greet/1/greet-1.jar": _zip({"greet.txt": "7"}),
        f"{stored}/plugin-1.pom": pom("plugin", "jar").encode(),
        f"{stored}/plugin-1.jar": _zip({"plugin.txt": "7"}),
    }
    pages |= {f"{url}.sha1": hashlib.sha1(content).hexdigest() for url, content in pages.items()}
    portal = "plugins.gradle.org/m2/com/example/plugin/1"
    return pages | {f"{portal}/plugin-1.{end}": MovedTo(f"{stored}/plugin-1.{end}") for end in ("pom", "jar")}


def npm_packages(*hosts):
    archive = tarball("greet")
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()
    dist = {"tarball": f"https://{hosts[0]}/greet/-/greet-1.0.0.tgz", "integrity": integrity}
    dist["shasum"] = hashlib.sha1(archive).hexdigest()
    versions = {"1.0.0": {"name": "greet", "version": "1.0.0", "dist": dist}}
    about = {"name": "greet", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    about["time"] = {"1.0.0": "2020-01-01T00:00:00Z"}
    return {
        f"{host}/greet{end}": page
        for host in hosts
        for end, page in (("", about), ("/-/greet-1.0.0.tgz", archive))
    }


def conda_packages():
    about = {
        "name": "greet",
        "version": "1.0",
        "build": "0",
        "build_number": 0,
        "depends": [],
        "subdir": "noarch",
    }
    files = {"info/index.json": json.dumps({**about, "noarch": "generic"}), "info/files": "share/greet\n"}
    archive = _tar({**files, "share/greet": "7"}, "w:bz2")
    about |= {"noarch": "generic", "size": len(archive), "sha256": hashlib.sha256(archive).hexdigest()}
    at, pages = "conda.anaconda.org/conda-forge", {}
    for machine in ("noarch", "linux-64", "linux-aarch64"):
        listing = {
            "info": {"subdir": machine},
            "packages": {"greet-1.0-0.tar.bz2": about} if machine == "noarch" else {},
        }
        pages[f"{at}/{machine}/repodata.json"] = listing
        pages[f"{at}/{machine}/repodata.json.zst"] = _zstd(json.dumps(listing).encode())
    return {**pages, f"{at}/noarch/greet-1.0-0.tar.bz2": archive}
