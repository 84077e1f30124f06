"""Checks that run Python or JavaScript, and checks that are made of other checks."""

import pytest
from servers import chat
from support import case, check, eventually, is_running, only, provider, statuses, suite, tool

import canary

YES, NO = check("contains", "h"), check("contains", "z")


def results_of(project, checks, reply="hi", **keys):
    """The result and message of each check."""
    data = suite(case(*checks, prompt=reply, **keys))
    return [(each["result"], each["message"]) for each in only(project.run(data))["assertions"]]


def assert_results(project, kind, expected, **keys):
    """`expected` has the result of each piece of code."""
    results = results_of(project, [check(kind, code) for code in expected], **keys)
    assert {code: result for code, (result, _) in zip(expected, results, strict=True)} == expected


def test_python(project):
    source = """
        from helper import WORD
        def get_assert(output, context):
            print("noise")
            return output == WORD
        async def later(output, context):
            return {"pass": False, "score": 1, "reason": "no"}
    """
    project.write("checks/own.py", source)
    project.write("checks/helper.py", "WORD = 'hi'")
    passing = [
        *("output == 'hi'", "0.01", "'true'", "json.loads('1') == math.floor(1.5)"),
        "context['prompt'] == 'hi' and context['vars']['count'] == 3",
        "if re.search('h', output):\n  return True\nreturn False",
        "file://checks/own.py",
    ]
    failing = [
        *("output == 'ho'", "0", "None", "[1]", "float('nan')", "1 / 0", "def ("),
        *("import sys\nsys.exit(0)", "file://checks/own.py:later"),
    ]
    expected = dict.fromkeys(passing, "pass") | dict.fromkeys(failing, "fail")
    assert_results(project, "python", expected, vars={"count": 3})


def test_javascript(project):
    tool("node")
    project.write("word.js", "module.exports = 'hi'")
    project.write("one.js", "module.exports = (output) => output === require('./word.js')")
    project.write("many.cjs", "module.exports = {long: (output) => output.length > 5}")
    project.write("later.mjs", "export default async (output) => output === await 'hi'")
    project.write("broken.js", "module.exports = (")
    passing = [
        *("output === 'hi';", "output.length", "const n = 2; output.length === n"),
        "console.log('false');\nconsole.error('x');\nreturn true",
        "Promise.resolve({pass: true, score: 0, reason: 'r'})",
        "context.prompt === 'hi' && context.vars.count === 3",
        *("file://one.js", "file://later.mjs"),
    ]
    failing = [
        *("output === 'ho'", "0", "NaN", "'true'", "undefined", "output.match(/hi/)"),
        *("JSON.parse(output)", "output\n.includes('hi')", "Promise.reject(new Error('no'))"),
        *("file://many.cjs:long", "file://many.cjs:missing", "file://broken.js"),
    ]
    expected = dict.fromkeys(passing, "pass") | dict.fromkeys(failing, "fail")
    assert_results(project, "javascript", expected, vars={"count": 3})


@pytest.mark.in_process
def test_scores_reasons_config_and_negation(project):
    checks = [
        check("python", "0.5", threshold=0.5),
        check("python", "context['config']['score']", threshold=0.5, config={"score": 0.4}),
        check("python", "{'pass': False, 'score': 1, 'reason': 'too curt'}"),
        check("python", "False", negate=True),
        check("python", "1 / 0", negate=True),
    ]
    results = results_of(project, checks)
    assert [result for result, _ in results] == ["pass", "fail", "fail", "pass", "fail"]
    assert (results[1][1], results[2][1]) == ("it scored 0.4, and needs 0.5", "too curt")
    assert "ZeroDivisionError" in results[4][1]


def test_javascript_shares_one_process_which_ends_with_the_run(project):
    tool("node")
    code = "setInterval(() => 0, 1000);\nreturn {pass: false, score: 0, reason: `${process.pid}`}"
    cases = (case(check("javascript", code), name=f"c{number}") for number in range(8))
    run = project.run(suite(*cases), "--max-workers", 4)
    (pid,) = {each["assertions"][0]["message"] for each in run["results"]}
    eventually(lambda: not is_running(pid))


@pytest.mark.in_process
def test_javascript_that_never_ends_is_an_error_and_the_next_check_still_runs(project, monkeypatch):
    tool("node")
    monkeypatch.setattr(canary, "SCRIPT_TIMEOUT_S", 3)
    expected = {"for (;;) {}\nreturn true": "error", "process.exit(0)": "error", "true": "pass"}
    assert_results(project, "javascript", expected)


@pytest.mark.in_process
def test_weighted_and_transformed(project):
    checks = [
        check("weighted", [YES | {"weight": 3}, NO], threshold=0.75),
        check("weighted", [YES, NO], threshold=0.75),
        check("weighted", [YES, NO]),
        check("weighted", [YES, check("pending", "to do")]),
        check("transformed", [check("python", "output == ['h']")], transform="JSON.parse(output)"),
    ]
    results = results_of(project, checks, '["h"]')
    assert [result for result, _ in results] == ["pass", "fail", "fail", "skipped", "pass"]
    assert results[1][1] == "the weighted score is 0.5, below 0.75: contains: the reply lacks 'z'"


@pytest.mark.in_process
def test_an_error_inside_a_group_is_not_outweighed(project, server):
    server.will(chat("no verdict"))
    group = check("weighted", [check("contains", "hello"), check("judge", "Is kind")], threshold=0)
    assert statuses(project.run(suite(case(group), judge=server.model()))) == ["error"]


@pytest.mark.in_process
def test_counts_distances_objects_and_trimming(project):
    holds = [
        check("word_count", min=3, max=3),
        check("levenshtein", ' So {"a": 2}', threshold=2),
        check("contains_json"),
        check("contains_json", {"required": ["a"]}),
        check("starts_with", " So", trim=False),
        check("equals", 'So {"a": 1}'),
    ]
    fails = [
        check("word_count", min=4),
        check("levenshtein", ' So {"a": 2}', threshold=1),
        check("contains_json", {"required": ["b"]}),
        check("starts_with", "So", trim=False),
        check("equals", 'So {"a": 1}', trim=False),
    ]
    results = results_of(project, holds + fails, ' So {"a": 1} ')
    assert [result for result, _ in results] == ["pass"] * len(holds) + ["fail"] * len(fails)


CODE = [
    check("python", "open('ran', 'w')"),
    check("javascript", "true"),
    check("weighted", [YES, check("python", "open('ran', 'w')")]),
    check("weighted", [check("command", "touch ran")]),
    check("transformed", [YES], transform="output"),
]


@pytest.mark.in_process
@pytest.mark.parametrize("code", CODE)
def test_a_pack_or_a_row_runs_no_code(project, code):
    project.write("pack.json", {"contracts": [code | {"id": "CODE"}]})
    project.write("rows.jsonl", canary.to_json({"prompt": "hi", "assertions": [code]}))
    for data in (suite(case(), packs=["pack.json"]), {"cases_file": "rows.jsonl"}):
        assert "a pack or a row runs no" in project.refuse(data)


def test_a_posted_suite_runs_no_code_unless_the_server_allows_it(project):
    with project.serve() as api:
        for code in CODE:
            status, reply = api.call("POST", "/api/runs", suite(case(code)))
            assert status == 400 and "--allow-command" in str(reply)
        config = {"providers": ["echo"], "prompts": ["hi"], "tests": [{"assert": CODE[:1]}]}
        assert api.call("POST", "/api/runs", config)[0] == 422
    assert not (project.folder / "ran").exists()
    with project.serve("--allow-command", token="secret") as api:
        posted = suite(case(check("python", "output == 'hello'")), on=provider("echo"))
        assert api.ok("POST", "/api/runs", posted)["passed"]
