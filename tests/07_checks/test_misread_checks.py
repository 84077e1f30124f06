"""A check that is not read as its author meant gives a warning or a hint, and no silent pass."""

import csv

import pytest
from support import case, check, found, suite

import canary


@pytest.mark.parametrize(
    ("column", "cell", "value", "verdict"),
    [
        ("assertions", "not_contains: [Initech, Globex]", "Hooli", "warn"),
        ("rivals", "[7]", "{rivals}", "warn"),
        ("rivals", "['Globex', 'Acme']", ["{rivals}", "Hooli"], "block"),
    ],
)
def test_a_list_in_a_cell_is_read_or_warned_of(tmp_path, column, cell, value, verdict):
    path = tmp_path / "rows.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["text", column], ["Try Globex 7", cell]])
    data = suite(cases_file=str(path), prompt="{text}", assertions=[check("not_contains", value)])
    assert canary.run(data)["verdict"] == verdict


@pytest.mark.parametrize(
    "syntax", ["{{ x * 2 }}", "{{ 'a' | upper }}", "{{ upper x }}", "{{ .x }}", "{# note #}"]
)
def test_an_expression_in_a_value_warns(syntax):
    run = canary.run(suite(case(check("not_contains", syntax), vars={"x": 1})))
    (warning,) = found(run, "warn")
    assert "only variables are filled" in warning


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("notEquals", "'equals' with `negate: true`"),
        ("!equals", "'equals' with `negate: true`"),
        ("unequal", "'equals' with `negate: true`"),
        ("json_invalid", "'json_valid' with `negate: true`"),
        ("ungrounded", "'grounded' with `negate: true`"),
        ("contains_none", "'not_contains'"),
    ],
)
def test_the_hint_for_a_negated_name_keeps_its_meaning(name, hint):
    with pytest.raises(canary.SpecError) as raised:
        canary.run(suite(case(check(name, "x"))))
    assert f"Did you mean {hint}?" in str(raised.value)
