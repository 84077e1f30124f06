"""Bad input gets `file:line`, a cause and exit 2, before anything is called."""

import copy
import random

import pytest
from support import case, check, provider, suite

import canary

CASE = "cases:\n  - name: c\n    prompt: hello\n"


def with_check(text):
    return f"{CASE}    assertions:\n      - {text}\n"


YAML_FAULTS = {
    "4: cases[0].assert: unknown key 'assert'. Did you mean 'assertions'?": CASE + "    assert: []",
    "4: cases[0].asertions: unknown key 'asertions'. Did": CASE + "    asertions: []",
    "1: tests: unknown key 'tests'. Did you mean 'cases'?": CASE.replace("cases", "tests"),
    "4: provider: unknown key 'provider'. Did you mean 'providers'?": CASE + "provider: []",
    "4: providers: the list is empty": CASE + "providers: []",
    "1: no case to run": "cases: []\n",
    "1: not a suite: expected a map with `cases`, got nothing": "\n",
    "5: cases[0].vars.assertions: these are checks, not a variable": (
        CASE + "    vars:\n      assertions: [{type: contains, value: x}]"
    ),
    "5: cases[0].assertions[0]: missing 'value'": with_check("{type: not_contains, values: [a]}"),
    "5: cases[0].assertions[0].value: is empty": with_check("{type: contains, value: ''}"),
    "5: cases[0].assertions[0].value: the list is empty": with_check("{type: contains, value: []}"),
    "5: cases[0].assertions[0].value: expected text, got nothing": with_check(
        "{type: equals, value: }"
    ),
    "5: cases[0].assertions[0].max: expected a number, got nothing": with_check(
        "{type: json_path, path: a, max: }"
    ),
    "5: cases[0].assertions[0].path: a path names one field": with_check(
        "{type: json_path, path: 'items[*].ssn', negate: true}"
    ),
    r"5: cases[0].assertions[0].value: in double quotes, \b is a backspace": with_check(
        r'{type: regex, value: "\bvoucher\b", negate: true}'
    ),
    "5: cases[0].assertions[0].value: no variable fills {{user.name}}": with_check(
        "{type: not_contains, value: '{{user.name}}'}"
    ),
    "4: providers: expected a list, got nothing": CASE + "providers:\n# - name: http",
    "4: providers: expected a list, got 'null'": CASE + "providers: null",
    "5: cases[0].assertions[0].value: expected text (in YAML, text that starts with '{' needs": (
        with_check("{type: contains, value: {card}}")
    ),
    "5: cases[0].assertions[0].type: unknown check 'contians'. Did you mean 'contains'?": (
        with_check("{type: contians, value: a}")
    ),
    "5: cases[0].assertions[0].ignore_case: unknown key 'ignore_case'. Did you mean 'case_ins": (
        with_check("{type: not_contains, value: a, ignore_case: true}")
    ),
    "5: cases[0].assertions[0].case_insensitive: unknown key": with_check(
        "{type: regex, value: a, case_insensitive: true}"
    ),
    "5: cases[0].assertions[0].severity: unknown value 'hihg'. Did you mean 'high'?": with_check(
        "{type: json_valid, severity: hihg}"
    ),
    "5: cases[0].assertions[0]: 'min' is above 'max'": with_check(
        "{type: json_path, path: a, min: 2, max: 1}"
    ),
    "5: cases[0].assertions[0]: this check needs a `judge`": with_check("{type: judge, value: a}"),
    "5: cases[0].assertions[0]: missing 'type'": with_check("contains: a"),
    "6: cases[0].assertions[1]: duplicate id 'a'": (
        with_check("{type: json_valid, id: a}") + "      - {type: equals, value: b, id: a}"
    ),
    "4: cases[0].matrix.lang: the list is empty": CASE + "    matrix: {lang: []}",
    "5: cases[0].assertions: duplicate key": CASE + "    assertions: []\n    assertions: []",
    "4: cases[1]: duplicate case name 'c'": CASE + "  - {name: c, prompt: x}",
    "2: cases[0]: has both 'prompt' and 'turns'": CASE + "    turns: [{prompt: a}]",
    "2: cases[0]: missing 'prompt'": "cases:\n  - name: c\n",
    "4: cases[0].providers: unknown provider 'bot'": CASE + "    providers: [bot]",
    "4: providers[1]: duplicate provider 'echo'. Give each a `label`": (
        CASE + "providers: [{name: echo}, {name: echo}]"
    ),
    "4: providers[0].name: unknown provider 'gemini'. Did you mean 'google'?": (
        CASE + "providers: [{name: gemini}]"
    ),
    "4: providers[0].template: unknown key 'template' here. It belongs under 'options'": (
        CASE + "providers: [{name: echo, template: x}]"
    ),
    "4: providers[0]: expected a URL such as": (
        CASE + "providers: [{name: http, options: {url: 'file:///x'}}]"
    ),
    "4: system_prompt_file: ": CASE + "system_prompt_file: gone.txt",
    "4: repeat: expected a whole number from 1 to": CASE + "repeat: 0",
    "4: prices.m: missing 'output'": CASE + "prices: {m: {input: 1}}",
    "3: not valid YAML": "cases:\n  - name: c\n   prompt: x\n",
    "2: not valid YAML": "name: é\ncases: \x01\n",
    "5: a second YAML document": f"{CASE}---\n{CASE}",
    "4: name: unknown tag !include": CASE + "name: !include x",
    "4: no anchor &a is complete": CASE + "x-loop: &a [*a]",
    "4: nested more than 100 levels deep": CASE + "x-deep: " + "[" * 200,
}


@pytest.mark.parametrize("message", YAML_FAULTS)
@pytest.mark.in_process
def test_yaml_faults(project, message):
    assert f"suite.yaml:{message}" in project.refuse(YAML_FAULTS[message])


TOML = '''
name = "a # b"  # [not] = a table
when = 1979-05-27 07:32:00

[[providers]]
name = "echo"
options.templat = """
[[cases]]
"""

[[cases]]
name = "a"
prompt = 'x'

[[cases]]
name = "b"
assertions = [
  { type = "contains", value = "]" },
  { type = "contians", value = "}" },
]

[[cases.turns]]
prompt = "x"

[[cases.turns]]
promt = "x"
'''


def test_every_problem_in_a_toml_file_has_its_line(bare):
    said = bare.refuse(bare.write("s.toml", TOML))
    assert [line.split(": ")[:2] for line in said.splitlines()] == [
        ["s.toml:2", "when"],
        ["s.toml:6", "providers[0].options.templat"],
        ["s.toml:18", "cases[1].assertions[1].type"],
        ["s.toml:25", "cases[1].turns[1].promt"],
        ["s.toml:24", "cases[1].turns[1]"],
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.json", '{"cases": [\n{"name": "c",\n"promt": "x"}]}', "3: cases[0].promt: unknown key"),
        ("s.json", '{"cases": [{"a": 1}],\n"cases": [{"a": 1}]}', "2: cases: duplicate key"),
        ("s.json", '{"cases": [],\n}', ": not valid JSON"),
        ("s.json", "[" * 100_000, "1: nested more than 100 levels deep"),
        ("s.toml", 'name = "a"\nname = "b"\n', "2: not valid TOML: duplicate key"),
        ("s.toml", 'name = "a"\ncases = [\n', "2: not valid TOML"),
        ("s.toml", '\n\nname = "é"'.encode("cp1252"), "3: not UTF-8 text"),
        ("s.toml", 'name = "a"'.encode("utf-16"), "1: not UTF-8 text"),
    ],
    ids=range(8),
)
def test_json_and_toml_faults(bare, name, content, message):
    said = bare.refuse(bare.write(name, content))
    assert said.startswith(f"{name}:")
    assert message in said


def test_a_missing_suite(bare):
    assert bare.refuse("gone.toml") == "gone.toml: cannot be read: No such file or directory\n"
    assert "no suite here" in bare.cli("run", status=2).stderr


def test_a_missing_extra_is_found_before_any_call(bare, server):
    assert "pip install PyYAML" in bare.refuse(CASE)
    needs_schema = suite(case(check("json_schema", {"type": "object"})), on=server.model())
    assert "pip install jsonschema" in bare.refuse(needs_schema)
    assert server.requests == []


def test_oversized_suites_are_refused_before_they_are_expanded(project):
    axes = {f"v{n}": list(range(10)) for n in range(12)}
    assert "the limit is 1,000,000" in project.refuse(suite(case(matrix=axes)))
    assert "the limit is" in project.refuse(suite(case(), case(name="d")), "--repeat", 600_000)
    levels = [f"x-{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]" for n in range(12)]
    assert "aliases expand past" in project.refuse("\n".join(["x-0: &a0 [x]", *levels, CASE]))


def test_validate_lists_every_problem(project):
    faulty = project.file_for("""
        providers: [{name: command}, {name: http}]
        cases:
          - name: c
            prompt: x
            assertions:
              - {type: regex, value: "("}
              - {type: max_cost_usd, value: cheap}
              - {type: json_schema, value: {type: objekt}}
              - {type: similarity, value: x, threshold: 80}
          - {name: c, prompt: y}
    """)
    lines = project.cli("validate", faulty, status=1).stdout.splitlines()
    causes = ["'cmd'", "'url'", "regex", "'cheap'", "'objekt'", "from 0 to 1", "duplicate case"]
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))


def test_validate_warns_counts_calls_and_calls_nothing(bare, server):
    bare.write("bot.py", "open('imported', 'w')\ndef reply(prompt): ...")
    providers = [server.model(model="new"), provider("python", function="bot.py:reply")]
    judge = server.model(api_key_env="UNSET_KEY")
    costed = case(check("max_cost_usd", 1), check("judge", "kind"), repeat=3)
    file = bare.file_for(suite(costed, case(name="d"), providers=providers, judge=judge))
    said = bare.cli("validate", file, status=0).stdout
    for expected in ("UNSET_KEY is not set", "'new' is unpriced", "the case has no checks"):
        assert expected in said
    assert said.endswith("OK, 2 cases, 2 providers. A run makes 8 calls, and 6 to the judge\n")
    assert server.requests == []
    assert not (bare.folder / "imported").exists()


def test_validate_takes_several_files(bare):
    bare.write("bot.py", "def reply(prompt): ...")
    typo = bare.write("typo.json", suite(case(), on=provider("python", function="bot.py:replu")))
    good = bare.write("good.json", suite(case(check("json_valid"))))
    lines = bare.cli("validate", typo, "gone.json", good, status=1).stdout.splitlines()
    causes = ["no function 'replu'", "cannot be read", "OK"]
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))


@pytest.mark.parametrize("flag", ["--repeat=0", "--max-workers=x", "--budget=nan", "--budget=-1"])
def test_bad_flags(bare, flag):
    assert "expected a" in bare.refuse(suite(case()), flag)


SOUND = suite(
    case(
        check("contains", ["a", "{v}"], severity="low"),
        check("json_path", 1, path="a", min=0, max=2),
        check("regex", "a+", id="r"),
        check("judge", "kind", threshold=0.5),
        vars={"v": "x"},
        matrix={"m": [1, 2]},
        providers=["fixture"],
    ),
    {"name": "t", "turns": [{"prompt": "a", "assertions": [check("json_valid")]}], "repeat": 2},
    on=provider("fixture", responses=[{"match": "a", "text": "b"}], default="c", timeout=5),
    judge=provider("fixture", default='{"score": 1}'),
    prices={"m": {"input": 1, "output": 2}},
    context="c",
    plugins=[],
)
ODD_VALUES = [None, True, -1, 1e999, 10**400, "", "{v}", "\ud83d\0", [], [[]], [{}], {}, {1: {}}]


def slots(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, dict | list):
            yield from slots(value)


def test_no_damaged_suite_gives_anything_but_a_spec_error():
    generator = random.Random(1)
    refused = 0
    for _ in range(1500):
        damaged = copy.deepcopy(SOUND)
        for holder, key in generator.sample(list(slots(damaged)), generator.randint(1, 2)):
            holder[key] = copy.deepcopy(generator.choice(ODD_VALUES))
        try:
            canary.render(canary.run(damaged), "junit")
        except canary.SpecError:
            refused += 1
    assert 1000 < refused < 1500
