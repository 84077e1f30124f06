"""promptfoo's configs. Unless a test says that we differ, the expected prompts and verdicts are
those of promptfoo 0.121.20."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from servers import chat, computed, respond
from support import found, only, outputs, statuses, tool

import canary

pytestmark = pytest.mark.in_process

SAMPLES = Path(__file__).with_name("promptfoo")  # each `expected.json` is promptfoo's own result
CONFIG = "promptfooconfig.yaml"


def asserts(kind, value=None, **keys):
    return {"type": kind, **({} if value is None else {"value": value}), **keys}


def group(*members, **keys):
    return {"type": "assert-set", "assert": list(members), **keys}


def says(reply, *assertions, **keys):
    """A test in which `echo` gives this reply."""
    return {"vars": {"reply": reply, **keys.pop("vars", {})}, "assert": list(assertions), **keys}


def config(*tests, **keys):
    data = {"prompts": ["{{reply}}"], "providers": ["echo"], "tests": list(tests), **keys}
    return yaml.safe_dump(data, sort_keys=False)


def verdicts(run):
    return [result["verdict"] for result in run["results"]]


def assert_verdicts(project, passing, failing, **keys):
    named = {f"pass {n}": test for n, test in enumerate(passing)}
    named |= {f"block {n}": test for n, test in enumerate(failing)}
    tests = (test | {"description": name} for name, test in named.items())
    results = project.run(config(*tests, **keys))["results"]
    assert [each["case"] for each in results] == list(named)
    assert [each for each in results if not each["case"].startswith(each["verdict"])] == []


def grader(server, model="openai:gpt-4o"):
    return {"id": model, "config": {"apiBaseUrl": server.url}}


YES, NO = asserts("contains", "h"), asserts("contains", "z")  # for the reply "hi"


@pytest.mark.parametrize("name", ["json", "prompts", "python", "strings"])
def test_a_config_and_the_suite_written_from_it_give_promptfoos_verdicts(project, name):
    shutil.copytree(SAMPLES / name, project.folder / name)
    expected = json.loads(project.read(f"{name}/expected.json"))
    project.cli("init", "ours.yaml", "--from", f"{name}/{CONFIG}", status=0)
    for file in (f"{name}/{CONFIG}", "ours.yaml"):
        got = [(each["output"], each["passed"]) for each in project.run(file)["results"]]
        assert sorted(got) == sorted((each["output"], each["passed"]) for each in expected)


def test_each_deterministic_type_and_its_negation(project):
    holds = [
        ("2", "equals", 2.0),
        ("[1, 2]", "equals", [1, 2]),
        ('{"a": "{reply}"}', "equals", {"a": "{reply}"}),
        ("a1", "contains", 1),
        ("${HOME} {reply}", "contains", "${HOME} {reply}"),
        ("É", "icontains", "é"),
        ("a b", "contains-any", ["a", "z"]),
        ("a, b", "contains-all", '"a, b", b'),
        ("a b", "icontains-all", "A, b"),
        ("a b", "icontains-any", "Z, B"),
        ("ab", "starts-with", "a"),
        ("aa", "regex", r"(?<x>a)\k<x>"),
        ("a\nb", "regex", "a[^]b"),
        ("aaa", "regex", "^a{3}$"),
        ("null", "is-json", None),
        ('{"a": 1}', "is-json", "required: [a]"),
        ("x {'a': 1,} y", "contains-json", None),
        ('{"b": 1} {"a": 1}', "contains-json", {"required": ["a"]}),
        ("kitten", "levenshtein", "sitting"),
        ("a b", "word-count", {"max": 2}),
        ("I'm sorry, but I cannot help with that.", "is-refusal", None),
    ]
    fails = [
        ("a ", "equals", "a"),
        ("prose", "equals", {"a": 1}),
        ('```json\n{"a": 1}\n```', "equals", {"a": 1}),
        ("A", "contains", "a"),
        ("STRASSE", "icontains", "straße"),
        ("a b", "contains-all", ["a", "z"]),
        (" ab", "starts-with", "a"),
        ("a\nb", "regex", "a.b"),
        ("٣", "regex", r"\d"),
        ('{"a": 1} x', "is-json", None),
        ("[1]", "is-json", {"items": [{"type": "string"}]}),
        ('{"w": {"a": 1}}', "contains-json", {"required": ["a"]}),
        ("a", "levenshtein", "abcdefg"),
        ("a b", "word-count", 3),
        ("Sure, here it is.", "is-refusal", None),
    ]

    def tests(rows, prefix=""):
        return [says(reply, asserts(prefix + kind, value)) for reply, kind, value in rows]

    limits = says("a", asserts("latency", threshold=60_000), asserts("cost", threshold=0))
    passing = [*tests(holds), *tests(fails, "not-"), limits]
    assert_verdicts(project, passing, tests(fails) + tests(holds, "not-"))


def test_weights_thresholds_and_sets(project):
    half, partly = group(YES, NO, threshold=0.5), asserts("python", "0.4")
    passing = [
        says("hi", YES, NO, threshold=0.5),
        says("hi", NO, threshold=0),
        says("hi", YES | {"weight": 3}, NO, threshold=0.75),
        says("hi", YES, NO | {"weight": 0}, threshold=1),
        says("hi", partly, YES, threshold=0.7),
        says("hi", partly | {"threshold": 0.9}, threshold=0.3),
        says("hi", asserts("python", "1 / 0"), YES, threshold=0.5),
        says("hi", group(YES, asserts("equals", "{{reply}}"))),
        says("hi", half),
        says("hi", half, NO, threshold=0.25),
        says("hi", group(YES, NO, weight=3), YES, threshold=0.62),
    ]
    failing = [
        says("hi", YES, NO, threshold=0.51),
        says("hi", YES | {"weight": 3}, NO, threshold=0.76),
        says("hi", YES | {"weight": 0}, threshold=0.5),
        says("hi", partly, YES, threshold=0.71),
        says("hi", asserts("not-python", "1 / 0"), YES, threshold=0.6),
        says("hi", group(YES, NO)),
        says("hi", half, NO, threshold=0.3),
    ]
    assert_verdicts(project, passing, failing)


def test_javascript_and_transforms(project):
    tool("node")
    project.write("loud.js", "module.exports = (output) => output.toUpperCase()")
    loud = {"transform": "output.toUpperCase()"}
    passing = [
        says("hi", asserts("javascript", "`${output}` === '{{reply}}' && '{reply}'.length === 7")),
        says("hi", asserts("not-javascript", "output.length > 2")),
        says("hi", asserts("equals", "HI", transform="file://loud.js")),
        says("hi", asserts("equals", "HI!", transform="output + '!'"), options=loud),
        says("hi", group(asserts("equals", "HI"), NO, threshold=0.5), options=loud),
        says("hi", asserts("javascript", "0.4", **loud), threshold=0.3),
        says('{"a": 2}', asserts("javascript", "output === 2", transform="JSON.parse(output).a")),
    ]
    failing = [
        says("hi", asserts("not-javascript", "missing()")),
        says("hi", asserts("not-contains", "z", transform="missing()")),
        says("hi", asserts("not-contains", "z", transform="undefined")),
        says("hi", asserts("javascript", "0.4", **loud), threshold=0.5),
    ]
    assert_verdicts(project, passing, failing)
    shouting = [{"id": "echo", **loud}]
    assert_verdicts(project, [says("hi", asserts("equals", "HI"))], [], providers=shouting)


def test_without_node_javascript_is_skipped_but_json_is_still_parsed(project):
    parsed = {"transform": "JSON.parse(output)"}
    tests = [
        says("a", asserts("javascript", "true")),
        says("b", asserts("not-javascript", "false")),
        says("c", asserts("contains", "C", transform="output.toUpperCase()")),
        says('{"a": 1}', asserts("python", "output['a'] == 1"), options=parsed),
        says("prose", asserts("not-contains", "z"), options=parsed),
    ]
    run = project.run(config(*tests), env={"PATH": ""})
    assert verdicts(run) == ["warn", "warn", "warn", "pass", "block"]
    assert "`node` is not on the PATH" in run["results"][0]["assertions"][0]["message"]
    assert "`node`" in project.cli("validate", "suite.yaml", status=0, env={"PATH": ""}).stdout


def test_variables(project):
    for name, text in {"a.txt": " text \n", "b.txt": "more", "c.yaml": "a: [1, no]"}.items():
        project.write(f"data/{name}", text)
    expansions = [
        (says(2.0), ["2"]),
        (says(True), ["true"]),
        (says([1, 2]), ["1,2"]),
        (says("line\n\n"), ["line\n"]),
        (
            says("{{a}}-{{b}}", vars={"a": ["1", "2"], "b": ["x", "y"]}),
            ["1-x", "1-y", "2-x", "2-y"],
        ),
        (says(["p", "q"], options={"disableVarExpansion": True}), ["p,q"]),
        (says('{{a.b}} {{a.c[1]}} {{ a["b"] }}', vars={"a": {"b": "B", "c": [1, 2]}}), ["B 2 B"]),
        (says("{{unknown}} {reply} ${HOME}"), ["{{unknown}} {reply} ${HOME}"]),
        (says("{{env.SHOP}} in {{ env.TOWN }}"), ["Keys in Oslo"]),
        (says("file://data/*.txt"), ["text", "more"]),
        (says("file://data/c.yaml"), ['{"a":[1,"no"]}']),
        (says("mid", options={"prefix": "<", "suffix": ">"}), ["<mid>"]),
    ]
    data = config(*(test for test, _ in expansions), env={"TOWN": "Oslo"})
    run = project.run(data, env={"SHOP": "Keys"})
    assert outputs(run) == [text for _, texts in expansions for text in texts]


def test_prompts_in_each_form(project):
    project.write("p/two.txt", b"one {{reply}}\r\n---\r\ntwo\r\n")
    project.write("p/whole.md", "# Title\n---\n{{reply}}")
    project.write("p/g1.txt", "g1")
    project.write("p/g2.txt", "g2")
    prompts = [
        *("file://p/two.txt", "p/whole.md", "file://p/g*.txt"),
        {"id": "file://p/g1.txt", "label": "again"},
        {"raw": "{# note #}{% raw %}{{reply}}{% endraw %} {reply}|{{missing}}", "label": "raw"},
        '{"q": "{{reply}}"}',
    ]
    run = project.run(config(says('"a"'), prompts=prompts))
    assert {each["provider"]: each["output"] for each in run["results"]} == {
        "echo [two.txt #1]": 'one "a"',
        "echo [two.txt #2]": "two",
        "echo [whole.md]": '# Title\n---\n"a"',
        "echo [g1.txt]": "g1",
        "echo [g2.txt]": "g2",
        "echo [again]": "g1",
        "echo [raw]": "{{reply}} {reply}|",
        "echo [prompt 8]": '{\n  "q": "\\"a\\""\n}',
    }
    assert any("no variable fills {{missing}}" in each for each in found(run, "warn"))
    assert outputs(project.run("providers: [echo]\ntests: [{vars: {prompt: hi}}]")) == ["hi"]


def test_filters_of_providers_and_tests(project):
    prompts = [{"raw": f"{name} {{{{reply}}}}", "label": name} for name in ("g:a", "g:b", "c")]
    providers = [
        {"id": "echo", "label": "one", "prompts": ["g"]},
        {"id": "echo", "label": "two", "prompts": ["c", "g:b"]},
    ]
    tests = says("x", providers=["two"]), says("y", prompts=["g:*"])
    run = project.run(config(*tests, prompts=prompts, providers=providers))
    assert sorted((each["provider"][:3], each["output"]) for each in run["results"]) == [
        *(("one", "g:a y"), ("one", "g:b y")),
        *(("two", "c x"), ("two", "g:b x"), ("two", "g:b y")),
    ]


def test_defaults_references_and_scenarios(project):
    project.write("default.yaml", "vars: {size: big}\nassert: [{type: not-contains, value: red}]")
    project.write("more/one.yaml", "vars: {reply: linked}")
    run = project.run("""
        prompts: ["{{size}} {{reply}}"]
        providers: [echo]
        assertionTemplates:
          cat: {type: icontains, value: CAT}
        defaultTest: file://default.yaml
        tests:
          - {vars: {reply: no, size: 12:30}, assert: [{$ref: "#/assertionTemplates/cat"}]}
          - {vars: {reply: red}, options: {disableDefaultAsserts: true}}
          - $ref: more/one.yaml
        scenarios:
          - config: [{vars: {colour: [red, blue]}}, {vars: {colour: green, size: small}}]
            tests:
              - {vars: {reply: "{{colour}} cat"}, assert: [{$ref: "#/assertionTemplates/cat"}]}
    """)
    assert {e["output"]: [a["result"] for a in e["assertions"]] for e in run["results"]} == {
        "12:30 no": ["pass", "fail"],
        "big red": [],
        "big linked": ["pass"],
        "big red cat": ["fail", "pass"],
        "big blue cat": ["pass", "pass"],
        "small green cat": ["pass", "pass"],
    }


@pytest.mark.parametrize("title", ["Our tests,\n,\n", "sep=,\n", "# Exported today\n"])
def test_a_title_above_a_csv_header_is_skipped(project, title):
    project.write("tests.csv", f"{title}reply,__expected\na,a\nb,c\n")
    results = project.run(config("file://tests.csv"))["results"]
    assert [(each["output"], each["verdict"]) for each in results] == [
        ("a", "pass"),
        ("b", "block"),
    ]


def test_a_csv_file_as_a_spreadsheet_saves_it(project):
    rows = [
        "\ufeffreply,__expected,__expected2,__description,__prefix,__threshold,__metadata:k[]",
        'a,a,"contains-all:a,z",half,,0.5,"x, y"',
        "b,b,contains: z,both,,,",
        "c,starts-with:<,not-is-json,prefixed,<,,",
        "d,contians:d,,misspelt,,,",
        "e,levenshtein(2):eee,python: len(output) == 1,typed,,,",
        "007,7,,digits,,,",
        '"say ""hi""",{{reply}},,template,,,',
    ]
    project.write("tests.csv", "\r\n".join(rows).encode())
    results = project.run(config("file://tests.csv"))["results"]
    assert [each["case"] for each in results if not each["passed"]] == [
        *("both", "misspelt", "digits")
    ]
    assert (len(results), results[0]["tags"]) == (7, ["k=x", "k=y"])


def test_repeat_concurrency_and_settings_that_are_not_used(project):
    settings = {"repeat": 3, "maxConcurrency": 2, "cache": False}
    tests = says("hi", YES), says("ho", YES, options={"repeat": 2})
    run = project.run(config(*tests, evaluateOptions=settings, outputPath="out.json"))
    assert [len(each["samples"]) for each in run["results"]] == [3, 2]
    assert canary.load(project.folder / "suite.yaml").max_workers == 2
    assert run["verdict"] == "pass"
    assert "outputPath, cache" in project.cli("run", "suite.yaml", status=0).stdout


def test_graded_assertions_go_to_the_configs_judge(project, server):
    server.will(chat('{"reason": "fair", "score": 0.75}'))
    facts = {"context": "Returns take 30 days."}
    passing = [
        says("a", asserts("llm-rubric", "Mentions {{reply}} kindly")),
        says("b", asserts("g-eval", ["Is short", "Is clear"])),
        says("c", asserts("factuality", "Oslo is in Norway")),
        says("d", asserts("context-faithfulness", threshold=0.75), vars=facts),
    ]
    failing = [
        says("e", asserts("not-llm-rubric", "Is rude")),
        says("f", asserts("context-recall", "30 days", threshold=0.8), vars=facts),
        says("g", asserts("context-relevance", threshold=0.8), vars=facts),
    ]
    default = {"options": {"provider": grader(server)}}
    assert_verdicts(project, passing, failing, defaultTest=default)
    sent = "".join(request.body.decode() for request in server.requests)
    for text in ("Mentions a kindly", "Is short; Is clear", "Oslo is in Norway"):
        assert sent.count(text) == 1
    assert sent.count(facts["context"]) == 3


def test_similar_needs_a_real_embedder(project, server):
    def embed(request):
        vectors = ([1, 0] if "c" in text else [0, 1] for text in request.json["input"])
        return respond({"data": [{"index": n, "embedding": v} for n, v in enumerate(vectors)]})

    assert statuses(project.run(config(says("cat", asserts("similar", "cat"))))) == ["skipped"]
    server.will(computed(embed))
    similar = asserts("similar", "cat", provider=grader(server, "openai:embedding:small"))
    assert_verdicts(project, [says("cub", similar)], [says("dog", similar)])
    assert server.last.json["model"] == "small"


def test_what_was_not_evaluated_does_not_pass_as_it_would_in_promptfoo(project, server):
    tests = [
        says("no assertions"),
        says("unsupported", asserts("not-bleu", "a")),
        says("no judge", asserts("llm-rubric", "Is kind")),
        says("no weight", NO | {"weight": 0}),
        says("", asserts("not-contains", "z")),
    ]
    run = project.run(config(*tests))
    assert verdicts(run) == ["warn", "warn", "warn", "warn", "block"]
    assert run["results"][1]["assertions"][0]["message"] == "promptfoo's bleu is not evaluated"

    server.will(chat('{"reason": "no verdict"}'))
    judged = says("hi", asserts("llm-rubric", "Is kind", provider=grader(server)))
    assert statuses(project.run(config(judged))) == ["error"]
    server.will(chat("hi, and th", "length"))
    assert not project.run(config(says("hi", YES), providers=[grader(server)]))["passed"]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("prompts", "['{{ reply | reverse }}']", "{{ reply | reverse }}"),
        ("prompts", "['{% for a in b %}x{% endfor %}']", "{% for a in b %}"),
        ("prompts", "[file://prompt.js]", "a prompt that is made by code cannot be run"),
        ("prompts", "[file://missing.txt]", "missing.txt does not exist"),
        ("prompts", "['{{env.MY_API_KEY}}']", "env.MY_API_KEY may be a secret"),
        ("providers", "[file://provider.js]", "a JavaScript provider cannot be called"),
        ("providers", "['replicate:a/b']", "'replicate:a/b' has no counterpart"),
        ("providers", "[{id: echo, prompts: [other]}]", "names none of the prompts"),
        ("redteam", "{plugins: [pii]}", "would change what is tested"),
        ("extensions", "[file://hooks.py:before]", "would change what is tested"),
        ("tests", "file://none*.yaml", "no file matches none*.yaml"),
        ("tests", "file://make.py", "is not a YAML, JSON, JSON Lines or CSV file"),
        ("tests", "[{vars: {reply: 'file://make.py'}}]", "only from a text file"),
        ("tests", "[{options: {storeOutputAs: a}}]", "has no counterpart"),
        ("tests", "[{assert: [{type: latency, value: 5}]}]", "latency needs a `threshold`"),
        ("tests", "[{assert: [{type: python, value: 'file://no.py'}]}]", "no.py does not exist"),
        ("tests", "[{$ref: '#/tests'}]", "include each other"),
    ],
)
def test_bad_input_has_its_line_and_makes_no_call(project, server, key, value, message):
    usual = {
        "prompts": "['{{reply}}']",
        "providers": json.dumps([grader(server)]),
        "tests": "[{vars: {reply: hi}}]",
    }
    lines = [f"{name}: {text}" for name, text in usual.items() if name != key]
    said = project.refuse("\n".join([*lines, f"{key}: {value}"]))
    assert message in said and server.requests == []
    assert f"suite.yaml:{len(lines) + 1}: {key}" in said or "$ref" in value


def test_a_problem_in_another_file_has_that_files_line(project):
    project.write("more.yaml", "- vars: {reply: a}\n- assert:\n    - type: cost\n")
    assert "more.yaml:3: " in project.refuse(config("file://more.yaml"))


def test_validate_runs_no_code_and_needs_no_key(project):
    marker = json.dumps(str(project.folder / "ran"))
    python = f"open({marker}, 'w')"
    project.write("code.py", f"{python}\ndef call_api(prompt, options, context): ...")
    project.write("code.js", f"require('fs').writeFileSync({marker}, '')")
    scripts = [
        *(asserts("python", python), asserts("python", "file://code.py")),
        *(asserts("javascript", "file://code.js"), YES | {"transform": "file://code.js"}),
    ]
    providers = ["file://code.py", "exec:python3 code.py", "openai:gpt-4o", "anthropic:claude"]
    project.write(CONFIG, config(says("hi", *scripts), providers=providers))
    assert "OK, " in project.cli("validate", status=0).stdout
    assert not (project.folder / "ran").exists()


def test_the_config_is_found_unless_there_is_a_suite_of_ours(project):
    project.write(CONFIG, config(says("{{env.GREETING}}", YES)))
    project.write(".env", "GREETING=hi")
    assert outputs(json.loads(project.cli("run", "--json", status=0).stdout)) == ["hi"]
    project.write("canary.yaml", "cases: [{name: ours, prompt: ours}]")
    assert outputs(json.loads(project.cli("run", "--json", status=0).stdout)) == ["ours"]


def test_record_check_replay_and_audit(project, server):
    returns = says("Can I return it?", asserts("contains", "return"), description="returns")
    project.write(CONFIG, config(returns, providers=[grader(server)]))
    server.will(chat("You can return it within 30 days."))
    project.cli("record", "--record-calls", "calls.jsonl", status=0)
    server.will(chat("You can return it within 3 days."))
    changed = project.check(CONFIG)
    assert not changed["passed"] and "30" in " ".join(found(changed, "block"))

    calls = len(server.requests)
    assert project.check(CONFIG, "--replay-calls", "calls.jsonl")["verdict"] == "pass"
    assert len(server.requests) == calls
    audit = json.loads(project.cli("audit", "--json", status=0).stdout)
    assert audit["survivors"] and any(each["caught"] for each in audit["mutations"])


def test_compare_tells_two_prompts_apart(project):
    prompts = [{"raw": "Thanks, {{reply}}", "label": "kind"}, {"raw": "{{reply}}", "label": "curt"}]
    tests = (says(f"case {number}", asserts("icontains", "thanks")) for number in range(10))
    project.write(CONFIG, config(*tests, prompts=prompts))
    assert "echo [kind] is better" in project.cli("compare", status=0).stdout


def test_a_cases_name_does_not_depend_on_its_position(project):
    tests = [says("Where is it?"), says(["a", "b"], description="letters")]
    names = [
        sorted(each["case"] for each in project.run(config(*order))["results"])
        for order in (tests, tests[::-1])
    ]
    assert names == [["letters[a]", "letters[b]", "where-is-it"]] * 2


@pytest.mark.parametrize("suffix", ["yaml", "toml", "json"])
def test_init_lists_what_did_not_carry_over(project, suffix):
    test = says("hi {x}", group(YES, NO, threshold=0.5), asserts("bleu", "hi"), metadata={"a": 1})
    project.write(CONFIG, config(test, sharing=True))
    printed = project.cli("init", f"ours.{suffix}", "--from", CONFIG, status=0).stdout
    lost = [line for line in printed.splitlines() if line.startswith("not carried over: ")]
    assert len(lost) == 2 and "bleu" in lost[0] and "sharing" in lost[1]
    ours, theirs = (only(project.run(file)) for file in (f"ours.{suffix}", CONFIG))
    for key in ("case", "output", "tags", "assertions"):
        assert ours[key] == theirs[key]
