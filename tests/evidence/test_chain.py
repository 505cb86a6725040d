"""The chain by itself: what a third party can tell from an export and the public key."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from executor import Evidence, EvidenceError, InputError
from executor.evidence import chain as chain_module
from executor.evidence.chain import Chain, default_folder
from executor.evidence.lines import members


def add(count, padding=""):
    with closing(Chain(default_folder())) as chain:
        for number in range(count):
            chain.append(members({"id": f"{number:012x}", "kind": "note", "text": f"n{number}{padding}"}))


def exported():
    return list(Evidence().export_lines())


@pytest.fixture
def check(tmp_path):
    def verify(lines, checkpoint=None):
        (tmp_path / "key.pem").write_text(Evidence().key.pem)
        (tmp_path / "export.jsonl").write_bytes(b"".join(lines))
        return Evidence(tmp_path / "export.jsonl", tmp_path / "key.pem").verify(checkpoint)

    return verify


def rechained(lines, start):
    """As a forger without the key would: every hash from `start` on is right again."""
    lines = list(lines)
    for index in range(start, len(lines)):
        previous = hashlib.sha256(lines[index - 1].rstrip()).hexdigest()
        lines[index] = lines[index].replace(json.loads(lines[index])["previous"].encode(), previous.encode())
    return lines


def test_the_documented_format_is_enough_to_check_an_export_without_this_package():
    add(3)
    key, previous = load_pem_public_key(Evidence().key.pem.encode()), "0" * 64
    for seq, line in enumerate(map(bytes.rstrip, exported()), 1):
        record = json.loads(line)
        assert (record["seq"], record["previous"]) == (seq, previous)
        signed = line.rpartition(b',"signature":"')[0]
        key.verify(bytes.fromhex(record["signature"]), hashlib.sha256(signed).digest())
        previous = hashlib.sha256(line).hexdigest()
    assert seq == 3


def test_a_change_to_any_byte_names_its_record(check):
    add(6)
    lines = exported()

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.integers(0, 5), st.integers(0, len(lines[0]) - 2), st.integers(33, 126))
    def edit(index, offset, byte):
        line = lines[index][:offset] + bytes([byte]) + lines[index][offset + 1 :]
        verdict = check([*lines[:index], line, *lines[index + 1 :]])
        assert (verdict.fault, verdict.record) == (
            (None, None) if line == lines[index] else ("edited", index + 1)
        )

    edit()


@pytest.mark.parametrize("index", [0, 1, 511, 512, 700, 1099])
def test_an_edit_with_all_later_hashes_mended_names_its_record(check, index):
    add(1100)
    lines = exported()
    lines[index] = lines[index].replace(b'"text":"n', b'"text":"x')
    verdict = check(rechained(lines, index + 1))
    assert (verdict.valid, verdict.fault, verdict.record) == (False, "edited", index + 1)


def test_removed_reordered_and_repeated_records_are_named(check):
    add(5)
    a, b, c, d, e = exported()
    for lines, expected in [
        ([a, b, c, d, e], (None, None)),
        ([a, b, d, e], ("removed", 3)),
        ([c, d, e], ("removed", 1)),
        (rechained([a, b, d.replace(b'"seq":4', b'"seq":3')], 2), ("edited", 3)),
        ([a, c, b, d, e], ("reordered", 2)),
        ([b, a, c, d, e], ("reordered", 1)),
        ([a, b, c, b, d, e], ("reordered", 2)),
        ([a, b, b"{}\n", c], ("edited", 3)),
        ([a, b, c[:-20]], ("edited", 3)),
        ([], ("empty", 1)),
    ]:
        verdict = check(lines)
        assert (verdict.fault, verdict.record) == expected


def test_only_a_checkpoint_shows_a_cut_or_rewritten_tail(check, tmp_path):
    add(5)
    checkpoint, lines = tmp_path / "checkpoint.json", exported()
    Evidence().checkpoint(checkpoint)
    assert check(lines[:3]).valid
    assert check(lines, checkpoint).valid
    verdict = check(lines[:3], checkpoint)
    assert (verdict.fault, verdict.record) == ("cut", 4)
    # Even the key's holder cannot write other records in their place.
    os.truncate(f"{default_folder()}/records/{1:012}.jsonl", len(b"".join(lines[:3])))
    add(4)
    assert Evidence().verify().valid
    assert Evidence().verify(checkpoint).record == 5


def test_another_key_verifies_nothing(check, monkeypatch, tmp_path):
    add(2)
    lines = exported()
    monkeypatch.setenv("EXECUTOR_HOME", str(tmp_path / "other"))
    assert "another key" in check(lines).message
    with pytest.raises(InputError, match="public key"):
        Evidence(tmp_path / "export.jsonl")
    with pytest.raises(InputError, match="not an Ed25519 public key"):
        Evidence(tmp_path / "export.jsonl", tmp_path / "export.jsonl")


def test_an_export_saved_on_windows_still_verifies(check):
    add(3)
    assert check([b"\xef\xbb\xbf", *(line.replace(b"\n", b"\r\n\r\n") for line in exported())]).last == 3
    with pytest.raises(InputError, match="UTF-16"):
        check([b"".join(exported()).decode().encode("utf-16")])


def test_many_processes_write_one_chain():
    code = (
        "from executor.evidence import chain; chain.SEGMENT_BYTES = 5000\n"
        "store = chain.Chain(chain.default_folder())\n"
        'for n in range(200): store.append(\'"id":"x","kind":"note"\')'
    )
    writers = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(5)]
    assert [writer.wait() for writer in writers] == [0] * 5
    verdict = Evidence().verify()
    assert (verdict.valid, verdict.last) == (True, 1000)
    assert len(os.listdir(f"{default_folder()}/records")) > 10


def test_a_writer_never_signs_on_top_of_an_edit():
    add(3)
    lines = exported()
    lines[0] = lines[0].replace(b"n0", b"x0")
    with open(f"{default_folder()}/records/{1:012}.jsonl", "wb") as file:
        file.writelines(rechained(lines, 1))
    with pytest.raises(EvidenceError, match="not as it was signed"):
        add(1)
    assert Evidence().verify().record == 1


@pytest.mark.parametrize(("cut", "last"), [(1, 4), (40, 3)])
def test_a_line_torn_by_a_crash_is_mended(cut, last):
    add(3)
    path = f"{default_folder()}/records/{1:012}.jsonl"
    os.truncate(path, os.path.getsize(path) - cut)
    add(1)
    verdict = Evidence().verify()
    assert (verdict.valid, verdict.last) == (True, last)


def test_pruning_keeps_the_chain_verifiable_and_cannot_be_faked(check, monkeypatch):
    now = time.time()
    for days_ago in (40, 20, 0):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now - days_ago * 86400)  # noqa: B023
            add(3)
    checkpoint = Evidence().checkpoint()
    assert [Evidence().prune(30), Evidence().prune(30)] == [3, 0]
    lines = exported()
    verdict = check(lines, checkpoint)
    assert (verdict.valid, verdict.first, verdict.last) == (True, 4, 10)
    assert (check(lines[1:]).fault, check(lines[1:]).record) == ("removed", 4)
    assert not check(lines[:-1]).valid
    assert Evidence().prune(0) == 7
    add(1)
    assert check(exported(), checkpoint).last == 12


def test_pruning_does_not_hide_a_removal(monkeypatch):
    monkeypatch.setattr(chain_module, "SEGMENT_BYTES", 1)
    add(3)
    os.unlink(f"{default_folder()}/records/{1:012}.jsonl")
    with pytest.raises(EvidenceError, match="record 1 was removed"):
        Evidence().prune(0)


def test_a_writer_notices_that_its_records_were_taken_away():
    with closing(Chain(default_folder())) as chain:
        chain.append('"id":"x","kind":"note"')
        shutil.rmtree(chain.records)
        os.mkdir(chain.records)
        with pytest.raises(EvidenceError, match="have been cut"):
            chain.append('"id":"y","kind":"note"')


def test_verifying_and_listing_do_not_hold_the_records_in_memory():
    add(6000, padding="x" * 2000)
    tracemalloc.start()
    try:
        assert Evidence().verify().last == 6000
        assert [record["seq"] for record in Evidence().latest(2)] == [6000, 5999]
        assert tracemalloc.get_traced_memory()[1] < 3 << 20
    finally:
        tracemalloc.stop()
