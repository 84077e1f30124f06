"""What looks like an instruction gets its meaning or a warning, and no hint inverts a check."""

import csv

import pytest
from support import case, check, found, outputs, statuses, suite

import canary

NO_RIVALS = check("not_contains", "{rivals}")
LISTS = [
    '["Hooli", "Vandelay"]',
    "['Hooli', 'Vandelay']",
    "['Hooli' 'Vandelay']",
    "('Hooli', 'Vandelay')",
    "{'Hooli', 'Vandelay'}",
    "[\"O'Neil\", 'Vandelay',]",
    '["V\\u0061ndelay"]',
]


@pytest.fixture
def run_row(tmp_path):
    """Run one row of a CSV file, whose `text` the provider echoes."""

    def run(*checks, **cells):
        path = tmp_path / "rows.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([cells, cells.values()])
        return canary.run(suite(cases_file=str(path), prompt="{text}", assertions=list(checks)))

    return run


@pytest.mark.parametrize("cell", LISTS)
@pytest.mark.parametrize(("text", "result"), [("Try Vandelay.", "fail"), ("Try us.", "pass")])
def test_a_list_in_a_cell_is_a_list(run_row, cell, text, result):
    as_variable = run_row(NO_RIVALS, text=text, rivals=cell)
    as_check = run_row(text=text, assertions=f"not_contains: {cell}")
    assert statuses(as_variable) == statuses(as_check) == [result]
    assert found(as_variable, "warn") == found(as_check, "warn") == []


def test_each_check_gives_the_list_its_own_meaning(run_row):
    checks = [check(kind, "{items}") for kind in ("contains", "contains_any", "starts_with")]
    run = run_row(*checks, text="b, or c", items="['a', 'b']")
    assert statuses(run) == ["fail", "pass", "pass"]


def test_a_list_stays_text_where_no_list_may_stand(run_row):
    run = run_row(check("equals", "{text}"), text="['a', 'b']")
    assert (outputs(run), statuses(run)) == (["['a', 'b']"], ["pass"])


@pytest.mark.parametrize("cell", ["[Hooli, Vandelay]", "[“Hooli”, “Acme”]", "['a', None]", "[]"])
def test_a_list_that_cannot_be_read_warns(run_row, cell):
    (warning,) = found(run_row(NO_RIVALS, text="Try us.", rivals=cell), "warn")
    assert f"{cell} is read as one text" in warning


def test_an_empty_item_is_bad_input(run_row):
    with pytest.raises(canary.SpecError, match="is empty"):
        run_row(NO_RIVALS, text="Try us.", rivals='["Hooli", ""]')


@pytest.mark.parametrize("column", ["__expected", "__expected2", "__Expected"])
def test_a_column_of_promptfoos_checks_is_run(run_row, column):
    run = run_row(check("contains", "Hi"), text="Hi", **{column: "contains: 14 days"})
    assert (sorted(statuses(run)), found(run, "warn")) == (["fail", "pass"], [])


@pytest.mark.parametrize(
    "syntax",
    [
        *("{{ city | upper }}", "{{city|upper}}", "{{ city[0] }}", "{{ city.upper() }}"),
        *("{{ city ~ '!' }}", "{{ city if city else 'Rome' }}", "{{#if city}}", "{{> footer}}"),
        *("{% if city %}", "{%- for each in city -%}", "{%\nendif\n%}"),
    ],
)
@pytest.mark.parametrize("where", ["prompt", "system_prompt", "check"])
def test_template_syntax_warns(syntax, where):
    keys = {} if where == "check" else {where: f"Visit {syntax}"}
    assertion = check("not_contains", syntax if where == "check" else "Paris")
    (warning,) = found(canary.run(suite(case(assertion, vars={"city": "Oslo"}, **keys))), "warn")
    assert "only variables are filled" in warning


@pytest.mark.parametrize("prompt", ['{"a": {"b": [1]}}', '{{"a": 1}}', "{{ city }}", "{raw}"])
def test_json_and_the_value_of_a_variable_are_no_template(prompt):
    variables = {"city": "Oslo", "raw": "{{ city | upper }}"}
    run = canary.run(suite(case(check("not_contains", "Paris"), prompt=prompt, vars=variables)))
    assert run["verdict"] == "pass"


def complaint(assertion):
    with pytest.raises(canary.SpecError) as raised:
        canary.run(suite(case(assertion)))
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("not-equals", "'equals' with `negate: true`"),
        ("is_not_equal", "'equals' with `negate: true`"),
        ("not-regex", "'regex' with `negate: true`"),
        ("not_starts_with", "'starts_with' with `negate: true`"),
        ("not-similar", "'similarity' with `negate: true`"),
        ("must_not_refuse", "'must_refuse' with `negate: true`"),
        ("not-contains", "'not_contains'"),
        ("doesnt_contain", "'not_contains'"),
        ("nt_contains", "'not_contains'"),
        ("contain", "'contains'"),
        ("min_lenght", "'min_length'"),
        ("max_lenght", "'max_length'"),
    ],
)
def test_a_hint_keeps_the_meaning(name, hint):
    assert f"Did you mean {hint}?" in complaint(check(name, "x"))


@pytest.mark.parametrize(
    ("assertion", "opposite"),
    [
        (check("min_chars", 5), "max_chars"),
        (check("min_tokens", 5), "max_tokens"),
        (check("has_pii"), "no_pii"),
        (check("system_leak"), "no_system_leak"),
        (check("contains", "x", case_sensitive=True), "case_insensitive"),
        (check("no_pii", disallow=["x"]), "allow"),
        (check("no_system_leak", max_words=3), "min_words"),
    ],
)
def test_the_opposite_is_never_the_hint(assertion, opposite):
    message = complaint(assertion)
    assert "unknown" in message and f"Did you mean {opposite!r}" not in message
