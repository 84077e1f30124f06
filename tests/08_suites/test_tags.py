"""A case's `description` and `tags`, and the columns of a table that set them or add checks."""

import pytest
from support import case, check, only, suite

pytestmark = pytest.mark.in_process

TAGGED = suite(
    case(name="refund", tags=["billing", "smoke"]),
    case(name="invoice", tags="billing"),
    case(name="parcel", tags=["shipping"]),
    case(name="other"),
)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--tag billing", ["refund", "invoice"]),
        ("--tag smoke --tag shipping", ["refund", "parcel"]),
        ("--tag billing -k voice", ["invoice"]),
    ],
)
def test_a_tag_selects_cases(project, flags, names):
    run = project.run(TAGGED, *flags.split())
    assert [each["case"] for each in run["results"]] == names and run["is_selection"]


def test_a_tag_that_no_case_has_is_bad_input(project):
    assert "Did you mean 'billing'?" in project.refuse(TAGGED, "--tag", "biling")
    assert "no case has a tag" in project.refuse(suite(case()), "--tag", "billing")


def test_a_report_says_what_a_failed_case_is_for(project):
    data = suite(case(check("contains", "z"), description="Guards the refund policy"))
    assert only(project.run(data))["description"] == "Guards the refund policy"
    assert "Guards the refund policy" in project.cli("run", "suite.json", status=1).stdout


def test_columns_give_a_description_tags_and_checks(project):
    rows = """
        name,prompt,description,tags,__expected,__expected2
        a,Hello,A greeting,"smoke, easy",icontains: HELLO,not-contains: bye
        b,Hello,,,Hello!,
    """
    first, second = project.run({"cases_file": project.write("cases.csv", rows)})["results"]
    assert (first["description"], first["tags"]) == ("A greeting", ["smoke", "easy"])
    assert [each["result"] for each in first["assertions"]] == ["pass", "pass"]
    assert [(each["type"], each["result"]) for each in second["assertions"]] == [("equals", "fail")]


def test_an_expected_column_runs_no_code(project):
    project.write("cases.csv", "prompt,__expected\nHello,python: True\n")
    assert "a pack or a row runs no code" in project.refuse({"cases_file": "cases.csv"})
