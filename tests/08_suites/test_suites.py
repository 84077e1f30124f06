"""What a suite means: formats, variables, matrix, defaults, selection and paths."""

import json

import pytest
from support import case, check, only, outputs, provider, script, statuses, suite

import canary

SAME_SUITE = {
    "s.toml": """
        name = "same"
        assertions = [{ type = "not_contains", value = "oops" }]
        [[cases]]
        name = "c"
        prompt = "{word} {{ n }} {day}"
        vars = { n = 1.10, day = 2025-03-01 }
        matrix = { word = ["a", "b"] }
        assertions = [{ type = "contains", value = "a 1.10" }]
    """,
    "s.json": """
        {"name": "same", "assertions": [{"type": "not_contains", "value": "oops"}],
         "cases": [{"name": "c", "prompt": "{word} {{ n }} {day}",
                    "vars": {"n": 1.10, "day": "2025-03-01"}, "matrix": {"word": ["a", "b"]},
                    "assertions": [{"type": "contains", "value": "a 1.10"}]}]}
    """,
    "s.yaml": """
        name: same
        assertions: [{type: not_contains, value: oops}]
        cases:
          - name: c
            prompt: "{word} {{ n }} {day}"
            vars: {n: 1.10, day: 2025-03-01}
            matrix: {word: [a, b]}
            assertions: [{type: contains, value: a 1.10}]
    """,
}


@pytest.mark.parametrize("name", SAME_SUITE)
@pytest.mark.parametrize("saved_on_windows", [False, True])
@pytest.mark.in_process
def test_the_three_formats_hold_the_same_data(project, name, saved_on_windows):
    project.write(name, SAME_SUITE[name])
    if saved_on_windows:
        project.write(name, project.read(name).replace("\n", " \r\n\r\n").encode("utf-8-sig"))
    run = project.run(name)
    assert outputs(run) == ["a 1.10 2025-03-01", "b 1.10 2025-03-01"]
    assert statuses(run) == ["pass", "pass", "pass", "fail"]


def test_yaml_scalars_stay_as_typed_where_text_is_wanted(project):
    run = project.run("""
        cases:
          - name: 007
            prompt: "{v}"
            matrix: {v: [sv, no, 12:30, 0755, 1.10, 2025-03-01, 0, false, null, 1e3, 0x1F]}
            assertions:
              - {type: not_contains, value: no, case_insensitive: yes}
              - {type: not_contains, value: 0755}
    """)
    typed = ["sv", "no", "12:30", "0755", "1.10", "2025-03-01", "0", "false", "null", "1e3", "0x1F"]
    assert outputs(run) == typed
    assert [r["case"] for r in run["results"] if not r["passed"]] == ["007[no]", "007[0755]"]


def test_zero_false_and_lists_become_json_text():
    variables = {"n": 0, "vip": False, "tags": ["é", None], "x": [{"type": []}]}
    checks = check("contains", 0), check("equals", '0 false ["é", null]')
    run = canary.run(suite(case(*checks, prompt="{n} {vip} {tags}", vars=variables)))
    assert statuses(run) == ["pass", "pass"]


def test_yaml_anchors_merges_and_x_keys(project):
    run = project.run("""
        x-shared: &shared
          prompt: shared prompt
          assertions: [{type: contains, value: shared, x-why: a note}]
        cases:
          - {<<: *shared, name: inherits}
          - {<<: *shared, name: overrides, prompt: !!str 12}
        ---
    """)
    assert (outputs(run), statuses(run)) == (["shared prompt", "12"], ["pass", "fail"])


def test_templates_are_filled_in_one_pass():
    variables = {"q": "explain {# and {other} and {{other}}", "other": "X"}
    run = canary.run(suite(case(check("contains", "e"), prompt='As {"a":1}: {q}', vars=variables)))
    assert outputs(run) == ['As {"a":1}: explain {# and {other} and {{other}}']
    assert run["verdict"] == "pass"


def test_matrix_order_and_names():
    matrix = {"mood": ["calm", "angry"], "lang": ["English", "日本語"]}
    run = canary.run(suite(case(prompt="{mood} {lang}", matrix=matrix, vars={"mood": "unused"})))
    names = ["c[calm,English]", "c[calm,日本語]", "c[angry,English]", "c[angry,日本語]"]
    assert [result["case"] for result in run["results"]] == names
    assert outputs(run)[2] == "angry English"


def test_variables_are_filled_into_checks_the_suites_too():
    cards = case(check("not_contains", "{card}"), prompt="{card}", matrix={"card": ["41", "55"]})
    run = canary.run(suite(cards, assertions=[check("contains", ["{card}"])]))
    assert statuses(run) == ["pass", "fail", "pass", "fail"]


def test_a_list_variable_is_a_list_to_a_check_and_null_is_refused():
    forbids = case(check("not_contains", "{rivals}"), prompt="try Acme")
    assert statuses(canary.run(suite(forbids, vars={"rivals": ["Globex", "Acme"]}))) == ["fail"]
    with pytest.raises(canary.SpecError, match=r"expected text, got nothing \(in case 'c'\)"):
        canary.load(suite(forbids, vars={"rivals": None}))


def test_the_same_check_may_stand_twice_with_two_severities():
    wants = check("contains", "absent")
    run = canary.run(suite(case(wants | {"severity": "low"}), assertions=[wants]))
    assert [finding["verdict"] for finding in run["findings"]] == ["block", "warn"]


def test_a_variable_can_give_a_checks_number():
    limited = case(check("max_output_tokens", "{n}"), prompt="x" * 40, matrix={"n": [9, 10]})
    assert statuses(canary.run(suite(limited))) == ["fail", "pass"]
    with pytest.raises(canary.SpecError, match="expected a number of 0 or more, got 'ten'"):
        canary.load(suite(limited | {"matrix": {"n": ["ten"]}}))


def test_a_misspelt_variable_warns_and_names_both_spellings():
    misspelt = case(check("contains", "for"), prompt="for {product}?", vars={"prodcut": "pen"})
    run = canary.run(suite(misspelt))
    assert run["verdict"] == "warn"
    assert "no variable fills {product} (not used here: prodcut)" in run["warnings"][0]


def test_an_unfilled_double_brace_is_an_error_even_in_a_shared_check():
    with pytest.raises(
        canary.SpecError, match=r"assertions\[0\].value: no variable fills \{\{town"
    ):
        canary.load(suite(case(), assertions=[check("contains", "Names {{town}}")]))


def test_a_variable_in_a_regex_is_left_and_warned_of():
    run = canary.run(suite(case(check("regex", "{card}", negate=True), vars={"card": "hello"})))
    assert "variables are not filled in a regex" in run["warnings"][0]


def test_the_suite_gives_its_cases_defaults():
    cases = {"name": "plain"}, {"name": "own", "vars": {"who": "you"}, "repeat": 1, "context": "B"}
    shared = {"prompt": "{who} {context}", "vars": {"who": "all"}, "context": "A", "repeat": 2}
    run = canary.run(suite(*cases, **shared))
    assert outputs(run) == ["all A", "you B"]
    assert [len(result["samples"]) for result in run["results"]] == [2, 1]


TWO_PROVIDERS = suite(
    case(name="refund"),
    case(name="Tone", matrix={"mood": ["calm", "angry"]}),
    case(name="theirs", providers=["b"]),
    providers=[{"name": "echo"}, {"name": "echo", "label": "b"}],
)


@pytest.mark.parametrize(
    ("patterns", "keys"),
    [
        (["refund", "theirs"], ["echo/refund", "b/refund", "b/theirs"]),
        (["tone[calm]"], ["echo/Tone[calm]", "b/Tone[calm]"]),
        (["b/t*y"], ["b/Tone[angry]"]),
    ],
)
def test_k_selects_cases(bare, patterns, keys):
    run = bare.run(TWO_PROVIDERS, *(f"-k{pattern}" for pattern in patterns))
    assert [f"{result['provider']}/{result['case']}" for result in run["results"]] == keys


def test_k_that_matches_nothing_is_bad_input(bare):
    assert "no case matches 'echo'" in bare.refuse(TWO_PROVIDERS, "-k", "refund", "-k", "echo")


def test_paths_are_relative_to_the_suite(bare):
    bare.write("evals/rows.csv", "q\nhi\n")
    bare.write("evals/system.txt", "Be brief.")
    bare.write("evals/bot.py", "def reply(prompt, system_prompt): return system_prompt + prompt")
    files = {"cases_file": "rows.csv", "system_prompt_file": "system.txt", "prompt": "{q}"}
    bare.write("evals/s.json", suite(on=provider("python", function="bot.py:reply"), **files))
    for run in (bare.run("evals/s.json"), bare.run("s.json", cwd="evals")):
        assert (outputs(run), run["warnings"]) == (["Be brief.hi"], [])


def test_a_path_from_the_working_directory_works_with_a_warning(bare):
    bare.write("system.txt", "Be brief.")
    echo = provider("echo", template="{system_prompt}", system_prompt_file="system.txt")
    run = bare.run(bare.write("evals/s.json", suite(case(), on=echo)))
    assert outputs(run) == ["Be brief."]
    assert "found only from the working directory" in run["warnings"][0]


def test_the_nearest_system_prompt_wins():
    echo = provider("echo", template="{system_prompt}")
    own = provider("echo", template="{system_prompt}", system_prompt="provider") | {"label": "own"}
    cases = case(name="a", vars={"x": "!"}), case(name="b", system_prompt="case")
    run = canary.run(suite(*cases, providers=[echo, own], system_prompt="suite{x}"))
    assert outputs(run) == ["suite!", "case", "provider", "case"]


def test_dotenv_fills_only_what_is_unset(bare):
    lines = ["# note", "export A = one # two", "", r'B="x\ny #z"', "C='$raw'", "D=x", "E=a#b", "F="]
    bare.write(".env", "\r\n".join(lines).encode("utf-8-sig"))
    show = script("import json, os; print(json.dumps([os.environ[name] for name in 'ABCDEF']))")
    run = bare.run(suite(case(), on=show), "--dotenv", ".env", env={"D": "shell"})
    assert json.loads(only(run)["output"]) == ["one", "x\ny #z", "$raw", "shell", "a#b", ""]
    assert bare.cli("--dotenv", ".env", "run", "suite.json").returncode == 0


def test_a_bad_dotenv_line_is_named_but_not_shown(bare):
    bare.write(".env", 'A=1\nKEY="unclosed-secret\n')
    said = bare.refuse(suite(case()), "--dotenv", ".env")
    assert said == ".env:2: expected NAME=value, with any quotes closed\n"
    assert "gone.env: cannot be read" in bare.refuse(suite(case()), "--dotenv", "gone.env")
