"""Programs in the sandbox work with the files whose secrets are replaced."""

import pytest

import executor
from tests.secrets.test_files import VALUE
from tests.support import ok, write


def test_a_script_with_a_secret_runs_without_it(open_box, project):
    write(project, {"start": f"#!/bin/sh\n. ./.env\nAPI_KEY={VALUE}\necho $PORT $DB $API_KEY\n"})
    write(project, {".env": f"PORT=8080\nDB=postgres://app:{VALUE}@db/shop\n"})
    (project / "start").chmod(0o755)
    assert (
        ok(open_box(), "sh start")
        == "8080 postgres://app:executor-placeholder@db/shop executor-placeholder\n"
    )


@pytest.mark.local
def test_a_new_key_in_a_hidden_file_costs_no_job_its_life(open_box, project):
    write(project, {".env": "A=s3cret\n"})
    box = open_box()
    job = ok(box, "sleep 60 & echo $!").strip()
    with open(project / ".env", "a") as file:
        file.write("B=s3cret\n")
    assert "s3cret" not in ok(box, f"kill -0 {job} && cat .env")


def test_diffs_mask_a_secret_and_show_the_code_around_it(box, project):
    command = f"""printf '%s\\n' 'token = next(it)' 'DB_PASS = "{VALUE}"' > a.py"""
    for diff in (box.dry_run(command).diff, executor.History(project).diff(box.run(command).id)):
        assert '+token = next(it)\n+DB_PASS = "[redacted]"\n' in diff
    ok(box, "rm a.py")
