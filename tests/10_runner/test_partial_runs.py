"""What a run says of samples that it did not draw: resumed ones, and cases that a merge lacks."""

import json
import subprocess
import time

import pytest
from support import case, check, json_lines, provider, suite, tool

pytestmark = pytest.mark.in_process
CHANGED = "files that git tracks have changed since the resumed samples were drawn"
CASES = [case(check("contains", name), name=name, prompt=name) for name in ("aa", "bb", "cc")]
DATA = suite(*CASES, on=provider("python", function="app.py:reply"))


def git(project, *words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
    subprocess.run([tool("git"), *identity, *words], cwd=project.folder, check=True)


def unfinished(project, in_git=True):
    """Leave a journal with two of three samples, and return its path."""
    project.write(
        "app.py",
        """
        import os
        def reply(prompt):
            assert prompt != "cc" or os.path.exists("mended")
            return prompt
    """,
    )
    project.write("prompt.txt", "Be kind.\n")
    project.write("index.bin", b"\0\1")
    project.file_for(DATA)
    if in_git:
        git(project, "init", "-q")
        git(project, "add", ".")
        git(project, "commit", "-qm", "Start")
        project.write("prompt.txt", "Be brief.\n")
        project.write("index.bin", b"\0\2")
    assert project.run(DATA)["ok"] == 2
    project.write("mended", "")
    (path,) = project.folder.glob(".canary/journal/*.jsonl")
    return path


@pytest.mark.parametrize(("seconds", "age"), [(300, "5 minutes"), (3 * 86_400, "3 days")])
def test_resume_gives_the_count_and_the_age_of_the_oldest_sample(project, seconds, age):
    path = unfinished(project, in_git=False)
    first, second = project.lines(path)
    assert abs(first["saved_at"] - time.time()) < 60 and "checkout" not in first
    path.write_bytes(json_lines([first, second | {"saved_at": second["saved_at"] - seconds}]))
    done = project.cli("run", "suite.json", "--resume", status=0)
    assert f"resumed with 2 samples in hand, up to {age} old" in done.stdout
    assert CHANGED not in done.stdout + done.stderr


@pytest.mark.parametrize(
    "saved_at", ["yesterday", None, [], "inf", "nan", "-inf", 10**400], ids=lambda v: str(v)[:9]
)
def test_a_damaged_time_is_bad_input(project, saved_at):
    path = unfinished(project, in_git=False)
    path.write_bytes(json_lines(line | {"saved_at": saved_at} for line in project.lines(path)))
    assert path.name in project.refuse(DATA, "--resume")


EDITS = {
    "edited": lambda project: project.write("prompt.txt", "Be rude.\n"),
    "binary": lambda project: project.write("index.bin", b"\0\3"),
    "reverted": lambda project: project.write("prompt.txt", "Be kind.\n"),
    "deleted": lambda project: (project.folder / "prompt.txt").unlink(),
    "added": lambda project: git(project, "add", project.write("new.txt", "New.")),
}


@pytest.mark.parametrize("committed", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_resume_warns_if_a_tracked_file_changed(project, edit, committed):
    unfinished(project)
    EDITS[edit](project)
    if committed:
        git(project, "commit", "-qam", "Edit")
    run = project.run(DATA, "--resume")
    assert CHANGED in run["warnings"][0] and run["spend"]["calls"] == 1


def test_that_warning_blocks_under_strict(project):
    unfinished(project)
    EDITS["edited"](project)
    assert project.run(DATA, "--resume", "--strict")["verdict"] == "block"


def test_neither_a_commit_of_the_same_files_nor_an_untracked_file_is_a_change(project):
    unfinished(project)
    git(project, "commit", "-qam", "Keep")
    project.write("notes.txt", "Untracked.")
    run = project.run(DATA, "--resume", "--strict")
    assert (run["warnings"], run["verdict"], run["spend"]["calls"]) == ([], "pass", 1)


def merged(project, *arguments):
    return json.loads(project.cli("report", *arguments, "--json").stdout)


@pytest.fixture(params=["run", "check"])
def parts(request, project):
    project.record(suite(*CASES))
    for name in ("aa", "bb", "cc"):
        project.run(suite(*CASES), "-k", name, "--save", f"{name}.json", command=request.param)


def test_a_merge_names_the_cases_that_it_lacks(project, parts):
    lacking = "the merged runs lack 1 case of the suite: echo/bb"
    done = project.cli("report", "aa.json", "cc.json", "--md", "r.md", status=0)
    assert lacking in done.stdout + done.stderr and "lack 1 case" in project.read("r.md")
    assert merged(project, "aa.json", "cc.json")["warnings"] == [lacking]
    project.cli("report", "aa.json", "cc.json", "--strict", status=1)


def test_a_merge_of_all_cases_is_a_whole_run(project, parts):
    run = merged(project, "cc.json", "aa.json", "bb.json", "--strict")
    assert (run["warnings"], run["verdict"], "is_selection" in run) == ([], "pass", False)


def test_so_is_one_made_in_two_steps(project, parts):
    project.cli("report", "aa.json", "bb.json", "--save", "both.json", status=0)
    run = merged(project, "both.json", "cc.json", "--strict")
    assert (run["warnings"], run["verdict"]) == ([], "pass")
