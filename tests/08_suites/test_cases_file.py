"""Rows of cases and of supplied outputs, as people save them."""

import json

import pytest
from support import case, check, only, outputs, script, statuses, suite

import canary

ROWS = {"prompt": "In {city}", "assertions": [check("contains", "{expected}")]}

SAME_ROWS = {
    "clean.csv": 'name,city,expected\na,Köln,Köln\nb,"1,5",no\n',
    "excel.csv": "\ufeffname;city;expected\r\na;Köln;Köln\r\n;;\r\n\r\nb;1,5;no\r\n;;\r\n",
    "mac.csv": 'name,city,expected\ra,Köln,Köln\rb,"1,5",no',
    "tabs.tsv": "name\tcity\texpected\na\tKöln\tKöln\nb\t1,5\tno\n",
    "titled.CSV": 'Cities, spring;;\n;;\nName;CITY ; Expected\na;Köln;Köln\nb;"1,5";no\n',
    "sep.csv": "sep=;\nname;city;expected;;\na;Köln;Köln;;\nb;1,5;no;;\n",
    "typed.csv": 'name, city, expected, note\na, Köln, Köln,\nb, "1,5", no , two\n',
    "rows.jsonl": (
        '\ufeff{"name": "a", "City": "Köln", "expected": "Köln"}\r\n\r\n'
        '{"case_id": "b", "vars": {"city": "1,5"}, "expected": "no"}'
    ),
    "array.json": json.dumps(
        [
            {"id": "a", "city": "Köln", "expected": "Köln"},
            {"id": "b", "city": "1,5", "expected": "no"},
        ],
        indent=1,
    ),
}


def run_rows(project, name, content, **keys):
    return project.run(suite(cases_file=project.write(name, content.encode()), **keys))


@pytest.mark.parametrize("name", SAME_ROWS)
def test_files_as_people_save_them(bare, name):
    run = run_rows(bare, name, SAME_ROWS[name], **ROWS)
    assert [result["case"] for result in run["results"]] == ["a", "b"]
    assert (outputs(run), statuses(run)) == (["In Köln", "In 1,5"], ["pass", "fail"])
    assert run["results"][1]["location"].split(":")[0].endswith(name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.csv", "city,expected\na,b\n\na,b,c\n", "r.csv:4: 3 cells under a header of 2"),
        ("r.csv", "city,expected\na\n", "r.csv:2: 1 cell under a header of 2"),
        ("r.csv", 'city,expected\na,b\n"a,b\nc,d\n', "r.csv:3: not valid CSV"),
        ("r.csv", "a,b\nc,d\n", "r.csv:1: no header row names any of"),
        ("r.csv", "city,City,expected\na,b,c\n", "r.csv:1: duplicate column 'city'"),
        ("r.csv", "city,expected\n", "r.csv has no rows"),
        (
            "r.csv",
            "city,expected\na,\n",
            "is empty, so there is nothing to check (in case 'row-1')",
        ),
        ("r.csv", "id,city,expected\n1,a,b\n1,c,d\n", "r.csv:3: duplicate case name '1'"),
        ("r.csv", "city,expected,asertions\na,b,c\n", "Did you mean 'assertions'?"),
        ("r.jsonl", '{"city": "a"}\n{"city": \n', "r.jsonl:2: not valid JSON"),
        ("r.jsonl", '{"city": "a"}\n"b"\n', "r.jsonl:2: expected a JSON object"),
        ("r.jsonl", '\n{"city": "a", "city": "b"}\n', "r.jsonl:2: city: duplicate key"),
    ],
)
def test_bad_rows(bare, name, content, message):
    assert message in bare.refuse(suite(cases_file=bare.write(name, content.encode()), **ROWS))


def test_json_and_quoted_lists_in_cells_survive(bare):
    rows = (
        "id,prompt,assertions\n"
        'q1,{"size":"L"},json_valid\n'
        'q2,"2,500 USD","contains-all:""2,500"",EUR\nstarts_with: 2,5"\n'
        'q3,x,"[{""type"": ""equals"", ""value"": ""x""}]"\n'
    )
    run = run_rows(bare, "r.csv", rows)
    assert outputs(run)[0] == '{"size":"L"}'
    assert statuses(run) == ["pass", "fail", "pass", "pass"]
    assert run["results"][1]["assertions"][0]["evidence"] == {"missing": ["EUR"]}


@pytest.mark.parametrize("value", ["Globex, Acme", '["Globex", "Acme"]', '"Acme"'])
def test_not_contains_takes_a_list_in_a_cell(bare, value):
    run = run_rows(bare, "r.csv", f"prompt;assertions\ntry Acme;not_contains: {value}\n")
    assert only(run)["assertions"][0]["evidence"] == {"found": ["Acme"]}


def test_a_later_row_is_never_taken_for_the_header(bare):
    run = run_rows(bare, "r.csv", "question,topic\na,b\nQuestion,Name\n", prompt="{question}")
    assert outputs(run) == ["a", "Question"]


def test_a_column_can_be_the_system_prompt(bare):
    echo = {"name": "echo", "options": {"template": "{system_prompt}|{prompt}"}}
    run = run_rows(bare, "r.csv", "prompt,System Prompt\na,b\nc,\n", on=echo, system_prompt="all")
    assert outputs(run) == ["b|a", "all|c"]


def test_a_line_separator_inside_a_string_does_not_split_the_row(bare):
    run = run_rows(bare, "r.jsonl", '{"prompt": "a\u2028b"}\n')
    assert outputs(run) == ["a\u2028b"]


def test_a_column_that_the_prompt_uses_is_only_a_variable(bare):
    run = run_rows(bare, "r.csv", "name,prompt\nAda,{x}\nAda,b\n", prompt="{name}: {prompt}")
    assert [result["case"] for result in run["results"]] == ["row-1", "row-2"]
    assert outputs(run) == ["Ada: {x}", "Ada: b"]


CRASHES = script("raise SystemExit('the provider was called')")
SUPPLIED = suite(case(check("contains", "30"), name="a"), case(name="7"), on=CRASHES, repeat=5)


def run_outputs(project, rows, data=SUPPLIED):
    project.write("out.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return project.run(data, "--outputs", "out.jsonl")


def test_supplied_outputs_are_all_scored_and_nothing_is_called(bare):
    rows = [{"case_id": "a", "output": text} for text in ("30", "3", "30", "30")]
    run = run_outputs(bare, [*rows, {"case_id": 7, "output": {"n": 1.5}, "cost_usd": 0.25}])
    first, second = run["results"]
    assert (first["pass_rate"], first["output"], first["passed"]) == (0.75, "3", False)
    assert (second["output"], second["cost_usd"], second["latency_ms"]) == (
        '{"n": 1.5}',
        0.25,
        None,
    )
    assert run["spend"]["calls"] == 0


@pytest.mark.parametrize("null", [None, float("nan")])
def test_a_missing_or_null_output_blocks(bare, null):
    run = run_outputs(bare, [{"case_id": "7", "output": null}])
    assert [result["error"][:17] for result in run["results"]] == [
        "no output was sup",
        "the reply is null",
    ]


def test_outputs_need_no_key():
    needs_key = suite(case(check("contains", "a")), on={"name": "anthropic"})
    assert canary.run(needs_key, outputs=[{"case_id": "c", "output": "a"}])["verdict"] == "pass"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"case_id": "b", "output": ""}, "unknown case 'b'"),
        ({"output": ""}, "missing 'case_id'"),
        ({"case_id": "a", "answer": ""}, "missing 'output'"),
        ({"case_id": "a", "output": "", "provider": "x"}, "unknown provider 'x'"),
        ({"case_id": "a", "output": "", "cost_usd": float("nan")}, "cost_usd: expected a number"),
    ],
)
def test_bad_outputs(bare, row, message):
    bare.write("out.jsonl", b"\n" + json.dumps(row).encode())
    assert f"out.jsonl:2: {message}" in bare.refuse(SUPPLIED, "--outputs", "out.jsonl")


def test_with_several_providers_a_row_names_its_own():
    two = suite(case(), providers=[{"name": "echo", "label": label} for label in "ab"])
    rows = [{"case_id": "c", "provider": label, "output": label.upper()} for label in "ba"]
    assert outputs(canary.run(two, outputs=rows)) == ["A", "B"]
    with pytest.raises(canary.SpecError, match="missing 'provider', one of: a, b"):
        canary.run(two, outputs=[{"case_id": "c", "output": "x"}])


def test_a_conversation_needs_a_reply_for_each_turn():
    turns = [{"prompt": word, "assertions": [check("equals", word)]} for word in "ab"]
    talk = suite({"name": "c", "turns": turns})
    run = canary.run(talk, outputs=[{"case_id": "c", "output": ["x", "b"]}])
    assert (statuses(run), only(run)["output"]) == (["fail", "pass"], "b")
    for fault in ({"error": "down"}, {"finish_reason": "length"}):
        assert only(canary.run(talk, outputs=[{"case_id": "c", "output": ["a", "b"], **fault}]))[
            "error"
        ]
    with pytest.raises(canary.SpecError, match="a reply for each of the 2 turns"):
        canary.run(talk, outputs=[{"case_id": "c", "output": "b"}])
