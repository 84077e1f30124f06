"""Seeded properties of every reader and every report, and files as people save them."""

import contextlib
import json
import random
from xml.etree import ElementTree

import pytest
from pages import Page
from support import ROOT, case, check, found, json_lines, rows_of, suite

import canary

AGENT = ROOT / "examples" / "agent-trace"
SUITE = json.dumps(suite(case(check("contains", "a"), name="a"), case(name="b")), indent=1)
ROWS = 'Name,Prompt,Repeat\na,"one, two",2\nb,three,1\n'
OUTPUTS = 'case_id,output,cost_usd\na,"a, b",0.5\nb,c,1\n'
YAML = "cases:\n  - name: a\n    prompt: |\n      a\n    assertions: [{type: regex, value: a}]\n"
TOML = '[[cases]]\nname = "a"\nprompt = "a"\nassertions = [{ type = "equals", value = "a" }]\n'
# For each kind of file, by its name: a sound text, and the command that reads it.
READERS = {
    "suite.json": (SUITE, "run"),
    "suite.yaml": (YAML, "run"),
    "suite.toml": (TOML, "run"),
    "pack.json": ((ROOT / "packs" / "json-api.json").read_text(), "run packed.json"),
    "policy.toml": ((AGENT / "policy.toml").read_text(), "trace t.json --policy"),
    "trace.json": ((AGENT / "failing.json").read_text(), "trace --policy p.toml"),
    "trace.jsonl": ((AGENT / "passing.jsonl").read_text(), "trace --policy p.toml"),
    "rows.csv": (ROWS, "run rows.json"),
    "outputs.csv": (OUTPUTS, "run s.json --outputs"),
    "outputs.jsonl": (json_lines(rows_of({"a": "a", "b": "c"})).decode(), "run s.json --outputs"),
    ".env": ('BOT_WORD=a\nexport BOT_OTHER="b c"\n', "run env.json --dotenv"),
}
PIECES = [*"\0\n\r\"'{}[],:=-\t\\\ufeffé", "&a", "*a", "!!x", "\\ud800", "{{a}}", "${A}"]
PIECES += ["null", "1e999", "NaN", "-1", "9" * 5000]
MARKS = [*'<>&|`\n\r\0\ud800\u202e\uffff\\" 🙂', "</pre>", "<script>", "]]>", "\x1b[31m", "{}"]
MARKS += ["30 days", "not", "返品", "jane@example.org"]
AS_SAVED = {
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: f"\n\n{text}\n \n",
    "trailing spaces": lambda text: text.replace("\n", "  \n").replace("  a  \n", "  a\n"),
    "no last line end": str.rstrip,
}
AS_EXPORTED = {
    "semicolons": lambda text: text.replace(",", ";").replace("; ", ", "),
    "tabs": lambda text: text.replace(",", "\t").replace("\t ", ", "),
    "upper-case header": lambda text: text[: text.index("\n")].upper() + text[text.index("\n") :],
    "empty rows": lambda text: text.replace("\n", "\n,,\n"),
    "a title": lambda text: f"Cases of March,,\n,,\n{text}",
}


@pytest.fixture
def read(project, monkeypatch, capsys):
    """Gives the exit status and all that is printed, for a file of this content."""
    monkeypatch.chdir(project.folder)
    project.write("s.json", SUITE)
    project.write("p.toml", READERS["policy.toml"][0])
    project.write("t.json", READERS["trace.json"][0])
    project.write("packed.json", suite(case(), packs=["pack.json"]))
    project.write("rows.json", {"cases_file": "rows.csv", "assertions": [check("contains", "two")]})
    echo = {"name": "echo", "options": {"template": "${BOT_WORD}|${BOT_OTHER}"}}
    project.write("env.json", suite(case(check("equals", "")), on=echo))

    def run(name, text):
        project.write(name, text.encode())
        command = READERS[name][1].split()
        is_named_by_a_suite = name in ("pack.json", "rows.csv")
        status = canary.main(command + ([] if is_named_by_a_suite else [name]) + ["--json"])
        return status, *capsys.readouterr()

    return run


def gist(printed):
    run = json.loads(printed)
    return [
        (r["case"], r["output"], r["cost_usd"], len(r["samples"]), r["verdict"])
        for r in run["results"]
    ]


@pytest.mark.parametrize("name", READERS)
def test_a_file_as_people_save_it_gives_the_same_result(read, name):
    text = READERS[name][0]
    status, clean, _ = read(name, text)
    assert status in (0, 1)
    for way, change in (AS_SAVED | (AS_EXPORTED if name.endswith(".csv") else {})).items():
        again, printed, said = read(name, change(text))
        assert (again, said) == (status, "") and gist(printed) == gist(clean), way


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("suite.yaml", "```yaml\ncases: []\n```", "a Markdown fence"),
        ("suite.yaml", "name:\xa0a\ncases: []", "no-break space"),
        ("suite.toml", "name =\xa0'a'", "no-break space"),
        ("suite.yaml", "cases:\n\t- name: a", "a tab indents it"),
        ("suite.json", '{\n// mine\n"cases": []}', "`//` starts no comment"),
        ("suite.json", '{"cases": [],\n}', "a comma comes before"),
        ("suite.json", "\n", "the file is empty"),
        ("trace.json", '[\n{"type": "tool_call", "tool": "a"},\n]', "a comma comes before"),
    ],
)
def test_a_common_slip_is_named(read, name, text, cause):
    status, _, said = read(name, text)
    assert status == 2 and cause in said


@pytest.mark.parametrize("name", READERS)
def test_no_damage_to_a_file_gives_a_traceback_or_a_refusal_with_no_reason(read, name):
    generator, statuses = random.Random(name), set()
    for _ in range(40):
        text = READERS[name][0]
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(text))
            text = text[:start] + generator.choice(PIECES) + text[start + generator.randint(0, 4) :]
        status, printed, said = read(name, text)
        assert said.strip() if status == 2 else json.loads(printed)["passed"] == (status == 0)
        statuses.add(status)
    assert 2 in statuses


def any_run(seed):
    generator = random.Random(seed)

    def text():
        return "a" + "".join(generator.choices(MARKS, k=generator.randint(0, 8)))

    def answer():
        call = {"name": text(), "args": {text(): text()}}
        return {"output": text(), "tool_calls": [call] * generator.randint(0, 1)}

    checks = [check("contains", "30 days"), check("no_pii", severity="low"), check("regex", "<")]
    names = [f"{n}{text()}{n}".replace("\ud800", "") for n in range(5)]
    cases = [case(*generator.sample(checks, 2), name=name, prompt=text()) for name in names]
    answers = {name: tuple(answer() for _ in range(generator.randint(1, 5))) for name in names}
    return suite(*cases, name=text()), rows_of(answers)


@pytest.mark.parametrize("seed", range(12))
def test_every_report_is_well_formed_for_any_text(seed):
    data, rows = any_run(seed)
    for result in canary.run(data, outputs=rows), canary.audit(data, outputs=rows):
        reports = {kind: canary.render(result, kind) for kind in canary.REPORT_FORMATS}
        assert not any(set(text) & set("\0\r\x1b\u202e\ud800") for text in reports.values())
        assert json.loads(reports["json"]) == result
        assert ElementTree.fromstring(reports["junit"].encode()).findall("testcase")
        for kind, scripts in [("html", 1), ("md", 0)]:
            assert len(Page(reports[kind]).all("script")) <= scripts  # it checks the nesting too


@pytest.mark.parametrize("seed", range(12))
def test_a_run_survives_saving_and_a_check_of_what_was_recorded_never_blocks(project, cli, seed):
    data, rows = any_run(seed)
    with contextlib.chdir(project.folder):
        given = project.file_for(data), "--outputs", project.write("o.jsonl", json_lines(rows))
        status = int(not canary.run(data, outputs=rows)["passed"])
        printed = cli("run", *given, "--save", "run.json", status=status).out
        assert cli("report", "run.json", "--save", "again.json", status=status).out == printed
        assert project.read("again.json") == project.read("run.json")

        cli("record", *given)
        project.write("o.jsonl", json_lines(random.Random(seed).sample(rows, len(rows))))
        checked = json.loads(cli("check", *given, "--json").out)
    assert (found(checked, "block"), checked["drifts"]) == ([], [])
