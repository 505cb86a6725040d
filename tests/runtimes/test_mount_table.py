"""The mount table is judged by its tree, whatever the order of its lines."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from executor.model.spec import Mount, SandboxSpec
from executor.runtimes.verification.mounts import MountTree, mount_faults, parse_mountinfo
from executor.util.paths import is_within

paths = st.lists(st.sampled_from(["a", "ab", "b c"]), max_size=3).map(lambda names: "/" + "/".join(names))
CONTEXT = 'rw,context="system_u:object_r:container_file_t:s0:c1,c2",seclabel'


def last_over(mounted, path):
    """The model: a mount hides all that was at or below its target."""
    return max(number for number, target in enumerate(mounted) if is_within(path, target))


def table(mounts, shuffler):
    """The kernel's text after these (target, root, kind, mode) are mounted one after the other."""
    targets, rows = [mount[0] for mount in mounts], []
    numbers = shuffler.sample(range(2, 1000), len(mounts))
    for at, (target, root, kind, mode) in enumerate(mounts):
        parent = numbers[last_over(targets[:at], target)] if at else shuffler.choice([1, numbers[0]])
        fields = [
            numbers[at],
            parent,
            f"0:{len(kind)}",
            root,
            target.replace(" ", "\\040"),
            f"{mode},relatime",
        ]
        rows.append(
            " ".join(map(str, [*fields, *shuffler.choice([[], ["master:1"]]), "-", kind, "x", CONTEXT]))
        )
    shuffler.shuffle(rows)
    return parse_mountinfo("\n".join(rows).encode())


@given(st.lists(paths, max_size=12), paths, st.integers())
def test_a_path_ends_in_the_last_mount_over_it(targets, path, seed):
    targets = ["/", *targets]
    lines = table(
        [(target, f"/{at}", "ext4", "rw") for at, target in enumerate(targets)], random.Random(seed)
    )
    assert MountTree(lines).showing(path).root == f"/{last_over(targets, path)}"


ROOT = ("/", "/", "overlay", "ro")
TMP, ENGINES_TMP = ("/tmp", "/", "overlay", "rw"), ("/tmp", "/", "tmpfs", "rw")
WORKSPACE, COVER = ("/w", "/nowhere/w", "ext4", "rw"), ("/w/.env", "/nowhere/cover", "ext4", "ro")
SOUND = [TMP, WORKSPACE, COVER]
SPEC = SandboxSpec(
    "sandbox",
    1000,
    1000,
    (
        Mount("/tmp", "/nowhere/tmp", True, layer="/nowhere/layer"),
        Mount("/w", "/nowhere/w", True),
        Mount("/w/.env", "/nowhere/cover"),
    ),
    {},
    None,
)
CONTAINERENV = "/containers/overlay-containers/1/userdata/.containerenv"


@pytest.mark.parametrize(
    ("mounts", "fault"),
    [
        (SOUND, None),
        ([ENGINES_TMP, *SOUND], None),
        ([*SOUND, ENGINES_TMP], "a second mount covers /tmp"),
        ([TMP, COVER, WORKSPACE], "a mount on a folder above it hides /w/.env"),
        ([*SOUND, ("/w/.env", "/nowhere/w/.env", "ext4", "ro")], "a second mount covers /w/.env"),
        ([TMP, WORKSPACE, (*COVER[:3], "rw")], "/w/.env is writable"),
        ([*SOUND, ("/run/.containerenv", CONTAINERENV, "tmpfs", "ro")], None),
        ([*SOUND, ("/run/.containerenv", CONTAINERENV, "tmpfs", "rw")], "unexpected tmpfs"),
        ([*SOUND, ("/run/.containerenv", "/podman/podman.sock", "tmpfs", "ro")], "unexpected tmpfs"),
        ([*SOUND, ("/run/secrets", "/containers/1/userdata/run/secrets", "tmpfs", "ro")], "unexpected tmpfs"),
        ([*SOUND, ("/run/.tmp", *TMP[1:])], None),
        ([*SOUND, ("/run/.tmp", "/home", "ext4", "rw")], "unexpected ext4"),
        ([*SOUND, ("/sys/firmware", "/crun/.empty-directory", "tmpfs", "ro")], None),
        ([*SOUND, ("/sys/firmware", "/crun/.empty-directory", "tmpfs", "rw")], "unexpected tmpfs"),
        ([*SOUND, ("/sys/firmware", "/crun", "tmpfs", "ro")], "unexpected tmpfs"),
    ],
)
def test_the_verdict_is_the_same_in_any_order(mounts, fault):
    for seed in range(20):
        faults = mount_faults(table([ROOT, *mounts], random.Random(seed)), SPEC)
        assert any(fault in each for each in faults) if fault else not faults, faults
