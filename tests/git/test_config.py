import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from executor.git.config import GitConfig, MalformedConfig, Setting, with_settings

NOISE = [
    b" ",
    b"\t",
    b"\r",
    b"\n",
    b"\r\n",
    b'"',
    b"\\",
    b"\\\n",
    b"\\n",
    b"#",
    b";",
    b"=",
    b"a",
    b"[b]",
    b"\xff",
]
HEADS = [b"[core]", b"[A.b]", b'[a "B\\"c.d"]', b"\nkey", b"\nK-2 =", b"\n\tpager = x", b"\n"]
TEXTS = st.lists(st.sampled_from(HEADS * 2 + NOISE), max_size=14).map(lambda parts: b"[s]" + b"".join(parts))


def as_git_reads(text):
    done = subprocess.run(["git", "config", "-f", "-", "-z", "-l"], input=text, capture_output=True, cwd="/")
    entries = (entry.partition(b"\n") for entry in done.stdout.split(b"\0")[:-1])
    return None if done.returncode else [Setting(key, value if has else None) for key, has, value in entries]


def spaced(found):
    # Git 2.45 and later keep a tab between words, where earlier ones make it a space.
    table = bytes.maketrans(b"\t\r", b"  ")
    return found and [(key, value and value.translate(table)) for key, value in found]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from([b"", b"\xef\xbb\xbf"]), TEXTS)
def test_settings_are_read_removed_and_added_as_git_sees_them(bom, text):
    try:
        config = GitConfig(bom + text)
    except MalformedConfig:
        assert as_git_reads(bom + text) is None
        return
    assert spaced(config.settings) == spaced(as_git_reads(bom + text))
    unwanted = config.settings[::2]
    kept = [setting for setting in config.settings if setting not in unwanted]
    assert spaced(as_git_reads(with_settings(config.without(set(unwanted)), unwanted))) == spaced(
        kept + unwanted
    )
