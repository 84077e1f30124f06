"""The schema for editors, held against the reader of suites."""

import contextlib
import copy
import io
import json
import random
import tomllib

import jsonschema
import pytest
import yaml
from manual import PAGES, blocks
from support import ROOT, case, check, provider, suite

import canary

TOUR = yaml.safe_load((ROOT / "examples" / "canary.example.yaml").read_text())
POLICY = yaml.safe_load(blocks("docs/traces.md", "yaml")[0])
MODEL = provider("openai", "m", temperature=0.5, api="chat", stop=["a"], headers={"a": "b"})
MANY_KEYS = suite(
    case(check("trace", POLICY), check("no_pii", kinds=["email"], severity="low"), repeat=2),
    case(check("format", "json", negate=True), name="b", matrix={"a": [1]}, setup=["true"]),
    {"name": "d", "turns": [{"prompt": "a", "assertions": [check("language", "en")]}]},
    providers=[MODEL, provider("fixture", responses=[{"match": "a", "text": "b"}])],
    judge=[provider("command", cmd=["a"], timeout=5)],
    embedder={"name": "hash"},
    prices={"m": {"input": 1, "output": 2}},
    packs=["json-api"],
)
VALUES = [None, True, 0, -1, 1.5, 7, "", "7", "yes", "LOW", "text", "${A}", [], ["a"], [[1]], {}]


def schema_of(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert canary.main(["schema", *arguments]) == 0
    return json.loads(printed.getvalue())


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(schema := schema_of())
    return jsonschema.Draft7Validator(schema)


def loads(data):
    with contextlib.suppress(canary.SpecError):
        return bool(canary.load(data))
    return False


def test_it_accepts_every_suite_of_the_project(validator):
    suites = [TOUR, MANY_KEYS, yaml.safe_load(canary.STARTER_YAML)]
    suites += (tomllib.loads(path.read_text()) for path in ROOT.glob("examples/*/*.toml"))
    suites += (tomllib.loads(text) for page in PAGES for text in blocks(page, "toml"))
    suites += (yaml.safe_load(text) for page in PAGES for text in blocks(page, "yaml"))
    suites += ({"assertions": json.loads(p.read_text())["contracts"]} for p in ROOT.glob("packs/*"))
    for data in suites:
        if not data.keys() & {"allowed_tools", "tasks", "plugins"}:
            validator.validate(data)


@pytest.mark.parametrize(
    "data",
    [
        suite(case(), asertions=[]),
        suite(case(promt="a")),
        suite({"prompt": "a"}),
        suite(case(repeat=0)),
        suite(case(repeat="many")),
        suite(case(check("contians", "a"))),
        suite(case(check("contains"))),
        suite(case(check("contains", "a", threshold=1))),
        suite(case(check("contains", "a", severity="grave"))),
        suite(case({"value": "a"})),
        suite(case(check("trace", {"max_step": 1}))),
        suite(case(check("trace", {"arguments": [{"type": "judge", "value": "a"}]}))),
        suite(case(), on={"name": "opnai"}),
        suite(case(), on={"name": "http"}),
        suite(case(), on={"name": "http", "url": "http://a"}),
        suite(case(), on=provider("anthropic", "m", seed=1)),
        suite(case(), on={"options": {"cmd": "a"}}),
        suite(case(), embedder={"model": "m"}),
        suite(case(), prices={"m": {"input": 1}}),
    ],
    ids=range(19),
)
def test_it_marks_what_the_reader_refuses(validator, data):
    assert (loads(data), validator.is_valid(data)) == (False, False)


def test_a_misspelt_key_is_named_and_not_hidden_in_an_any_of(validator):
    data = suite(
        case(check("contains", "a", negat=True), repat=3), on=provider("echo", templat="a")
    )
    named = sorted(error.message.split()[0] for error in validator.iter_errors(data))
    assert named == ["'negat'", "'repat'", "'templat'"]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


@pytest.mark.parametrize("seed", range(2))
def test_it_never_marks_what_the_reader_takes(validator, seed):
    generator, taken = random.Random(seed), 0
    for _ in range(150):
        data = copy.deepcopy(MANY_KEYS)
        parent, key = generator.choice(list(slots(data)))
        parent[key] = generator.choice(VALUES)
        if loads(data):
            taken += 1
            validator.validate(data)
    assert taken > 20


def test_every_reader_says_what_it_takes(validator):
    """Only those of any data give a key no schema. A new reader needs `@accepts`."""
    definitions = validator.schema["definitions"]
    untyped = {name.split("-")[1] for name in definitions if definitions[name] == {}}
    ours = {"context", "body", "value", "equals", "config"}
    ours |= {"type", "name", "params"}  # these choose a shape, or have the one that `op` chooses
    assert untyped - ours == {
        key
        for vendor in ("openai", "anthropic", "google")
        for key, kind in canary.PROVIDERS[vendor].options.readers.items()
        if kind is canary.read_data
    }
    assert json.dumps(definitions["check"]).count('"value": {"$ref"') > 20


def test_a_suites_plugins_are_in_its_schema_and_it_may_name_the_schema(project):
    project.write("my_plugins.py", blocks("docs/python.md", "python")[1])
    data = {"$schema": "./s.json"} | yaml.safe_load(blocks("docs/python.md", "yaml")[0])
    file = project.file_for(data | suite(case()))
    own = jsonschema.Draft7Validator(json.loads(project.cli("schema", file, status=0).stdout))
    assert own.is_valid(data) and project.run(file)["passed"]
    assert not own.is_valid(data | {"assertions": [check("max_words", 1.5)]})


def test_messages_and_files_are_described(validator):
    def talk(*messages, **keys):
        return suite({"name": "c", "messages": list(messages), **keys})

    hello = {"role": "user", "content": "Hi"}
    assert validator.is_valid(talk(hello, files=["a.png"]) | {"files": "b.pdf"})
    assert validator.is_valid(talk(hello | {"content": [{"type": "text", "text": "Hi"}]}))
    wrong = talk(), talk({"role": "user"}), talk(hello | {"role": "usr"}), talk(hello, files=[{}])
    assert not any(map(validator.is_valid, wrong))
