"""The project as a newcomer meets it: the lone file, the examples and the layout."""

import ast
import itertools
import json
import re
import shutil
import subprocess
import symtable
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from support import CANARY, ROOT, case, check, suite

import canary

SOURCE = CANARY.read_text(encoding="utf-8")
BOT = ROOT / "examples" / "support-bot"


@pytest.fixture
def bot_url(request, monkeypatch):
    monkeypatch.setenv("BOT_PROMPT", request.param)
    command = [sys.executable, BOT / "bot.py", "--serve", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as bot:
        yield bot.stdout.readline().decode().strip()
        bot.kill()


@pytest.mark.parametrize(
    ("bot_url", "status"), [("prompt.txt", 0), ("prompt-broken.txt", 1)], indirect=["bot_url"]
)
def test_the_file_alone_with_no_packages_gates_an_http_bot(tmp_path, bot_url, status):
    venv.create(tmp_path / "env", symlinks=True)
    folder = tmp_path / "repo"
    folder.mkdir()
    shutil.copy(CANARY, folder)

    def canary_py(*arguments):
        command = [tmp_path / "env" / "bin" / "python", "canary.py", *arguments]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True)

    assert canary_py("init").stdout.startswith("wrote canary.toml")
    assert canary_py("run", "--strict").returncode == 0
    options = {"url": bot_url, "body": {"messages": "{messages}"}, "response_path": "reply.text"}
    refund = case(check("contains", "30 days"), prompt="Can I get a refund?")
    data = suite(refund, on={"name": "http", "options": options})
    (folder / "bot.json").write_text(json.dumps(data))
    assert canary_py("run", "bot.json").returncode == status


@pytest.mark.parametrize(
    ("bot_url", "failed"), [("prompt.txt", 0), ("prompt-broken.txt", 1)], indirect=["bot_url"]
)
@pytest.mark.parametrize("file", ["canary.toml", "command.toml", "http.toml"])
def test_the_support_bot_turns_red_on_its_second_prompt(bare, bot_url, file, failed):
    run = bare.run(str(BOT / file), "--strict", env={"BOT_URL": bot_url})
    assert [r["case"] for r in run["results"] if not r["passed"]] == ["refund"] * failed


@pytest.mark.parametrize("path", [None, "a/s.toml", "s.json", "s.yml"])
def test_init_writes_a_suite_that_passes_and_never_overwrites(project, path):
    arguments = [path] if path else []
    project.cli("init", *arguments, status=0)
    project.cli("validate", *arguments, status=0)
    project.cli("run", *arguments, "--strict", status=0)
    project.write(path or "canary.yaml", "mine")
    assert "exists already" in project.cli("init", *arguments, status=2).stderr
    assert project.read(path or "canary.yaml") == "mine"


def test_init_does_not_hide_a_suite_in_another_format(project):
    project.write("canary.toml", "")
    project.cli("init", status=2)
    assert not (project.folder / "canary.yaml").exists()


@pytest.mark.parametrize("name", ["canary", "llm-canary"])
def test_the_installed_commands_take_llm_canarys_flags(project, name):
    file = project.file_for(suite(case(check("contains", "absent"))))
    flags = [
        "--junit",
        "j.xml",
        "--md",
        "m.md",
        "--json",
        "--max-w",
        "2",
        "--rep",
        "1",
        "--verbose",
    ]
    command = [Path(sys.executable).with_name(name), "run", file, *flags]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["failed"]) == (1, 1)


def test_the_script_header_lists_every_extra():
    header = tomllib.loads(re.search(r"^# (dependencies = .*)", SOURCE, re.MULTILINE)[1])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        project["optional-dependencies"][name] for name in ("yaml", "schema", "http", "server")
    ]
    assert header["dependencies"] == list(itertools.chain(*extras))
    assert project["dependencies"] == []


PARTS = re.findall(r"(?m)^# Part (\d+)\. (.+)", SOURCE)
SECTIONS = [
    (line_number, int(found[1]), int(found[2]))
    for line_number, line in enumerate(SOURCE.splitlines(), start=1)
    if (found := re.match(r"# --- (\d+)\.(\d+) ", line))
]


def test_the_contents_list_matches_the_parts():
    assert re.findall(r"(?m)^ +(\d+)\. (.+?)(?:  .*)?$", canary.__doc__) == PARTS


def test_sections_are_numbered_in_order_within_their_part():
    numbers = []
    for part, text in enumerate(re.split(r"(?m)^# Part ", SOURCE)[1:], start=1):
        assert text.startswith(f"{part}. ")
        numbers += [(part, index + 1) for index in range(text.count("\n# --- "))]
    assert [(part, index) for _, part, index in SECTIONS] == numbers


def test_an_introduction_names_the_section_in_which_a_thing_is_defined():
    comments = " ".join(line[2:] for line in SOURCE.splitlines() if line.startswith("# "))
    references = re.findall(r"`(\w+)` \((\d+)\.(\d+)\)", comments)
    assert references
    for name, part, index in references:
        definition = re.search(rf"(?m)^(?:(?:def|class) {name}\b|{name}(?::| =))", SOURCE)
        line = SOURCE.count("\n", 0, definition.start())
        assert max(each for each in SECTIONS if each[0] <= line)[1:] == (int(part), int(index)), (
            name
        )


def test_each_part_has_a_folder_of_tests():
    folders = sorted(path.name[:2] for path in (ROOT / "tests").glob("[0-9][0-9]_*"))
    assert folders == [number.zfill(2) for number, _ in PARTS]


def bound_names(node):
    for child in ast.walk(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif isinstance(child, ast.arg | ast.FunctionDef):
            yield child.arg if isinstance(child, ast.arg) else child.name


def test_each_section_uses_only_those_above_it():
    def section(node):
        return sum(line <= node.lineno for line, *_ in SECTIONS)

    statements = ast.parse(SOURCE).body
    defined_in = {}
    for node in statements:
        is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
        targets = getattr(node, "targets", [getattr(node, "target", ast.Pass())])
        for name in [node.name] if is_definition else itertools.chain(*map(bound_names, targets)):
            assert name not in defined_in, f"{name} is defined twice"
            defined_in[name] = section(node)
    for node in statements:
        used = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        here = section(node)
        below = {name for name in used if defined_in.get(name, 0) > here}
        assert not below - set(bound_names(node)), f"line {node.lineno}"


# The first is a public keyword, and the second is bound by its name in a URL's query.
FIXED_PARAMETERS = {(name, "run") for name in ("gate", "explain", "compare_page", "history_page")}


def shadowed_names(table, top_level):
    for child in table.get_children():
        if child.get_type() == "function":
            yield from ((child.get_name(), name) for name in top_level & set(child.get_locals()))
        yield from shadowed_names(child, top_level)


def test_no_local_shadows_a_top_level_name():
    module = symtable.symtable(SOURCE, "canary.py", "exec")
    defined = {each.get_name() for each in module.get_symbols() if each.is_assigned()}
    assert set(shadowed_names(module, defined)) == FIXED_PARAMETERS


def test_no_code_asks_for_a_particular_check():
    assert not re.findall(r"\.function (?:is|in|not in|==|!=) .*", SOURCE)
