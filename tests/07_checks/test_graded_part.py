"""Which part of a reply is graded: the answer after the reasoning, and its own block of JSON."""

import pytest
from support import check, scored

DRAFT, FINAL = '{"state": "open"}', '{"state": "closed"}'
REASONING = [
    *(
        f"<{name}>%s</{name}>"
        for name in ("think", "thinking", "thought", "thoughts", "reasoning", "reflection")
    ),
    "<scratchpad>%s</scratchpad>",
    "<seed:think>%s</seed:think>",
    "<mm:think>%s</mm:think>",
    "<inner_monologue>%s</inner_monologue>",
    '<thinking type="x">%s</thinking>',
    "\ufeff<think>%s</think>",
    "<|start|>assistant<|channel|>analysis<|message|>%s<|end|>"
    "<|start|>assistant<|channel|>final<|message|>",
    "<Thought>%s</Thought>",
    "\n <THINKING>%s</THINKING>",
    "[THINK]%s[/THINK]",
    "◁think▷%s◁/think▷",
    "<|begin_of_thought|>%s<|end_of_thought|>",
    "<|START_THINKING|>%s<|END_THINKING|>",
    "<|channel|>analysis<|message|>%s<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel>thought\n%s<channel|>",
    "%s</thought>",
    "<thinking>Hm.</thinking>\n<reflection>%s</reflection>",
]


def result(output, assertion):
    return scored(output, assertion)["result"]


def states(output):
    """The states that `json_path` accepts."""
    checks = {each: check("json_path", each, path="state") for each in ("open", "closed")}
    return [each for each, assertion in checks.items() if result(output, assertion) == "pass"]


def block(language, code):
    return f"```{language}\n{code}\n```\n"


@pytest.mark.parametrize("wrapper", REASONING)
def test_reasoning_is_not_the_answer_but_may_not_have_forbidden_text(wrapper):
    output = wrapper % f"Perhaps {DRAFT}." + "\n" + FINAL
    assert states(output) == ["closed"]
    assert result(output, check("equals", FINAL)) == "pass"
    assert result(output, check("not_contains", "Perhaps")) == "fail"


def test_reasoning_that_never_ends_leaves_no_answer():
    assert result("<thought>It is Paris, or", check("contains", "Paris")) == "fail"


@pytest.mark.parametrize(
    "output",
    [
        "Paris.\n<reasoning>It is the capital.</reasoning>",
        "Paris. End the block with `</thought>` as usual.",
        '{"city": "Paris", "tag": "a</reasoning>b"}',
    ],
)
def test_a_tag_later_in_the_answer_removes_nothing(output):
    assert result(output, check("contains", "Paris")) == "pass"


@pytest.mark.parametrize(
    "assertion",
    [check("starts_with", "<reasoning>"), check("regex", "<reasoning>.+</reasoning>")],
)
def test_a_check_that_names_a_tag_reads_the_whole_output(assertion):
    output = "<reasoning>It is the capital.</reasoning>Paris"
    assert (result(output, assertion), result("Paris", assertion)) == ("pass", "fail")
    assert result(output, assertion | {"negate": True}) == "fail"


CURL = f"curl -d '{DRAFT}' localhost"


@pytest.mark.parametrize(
    "output",
    [
        block("sh", CURL) + "It gives:\n" + block("json", FINAL),
        block("python", DRAFT) + block("JSON", FINAL),
        block("", DRAFT) + block("jsonc", FINAL),
        block("", CURL) + block("", FINAL),
        block("", CURL) + FINAL,
        f"~~~bash\n{CURL}\n~~~\n{FINAL}",
        f"1. Run:\n   ```sh\n   {CURL}\n   ```\n{FINAL}",
        block("python", f"ticket = {DRAFT}") + f"It gives {FINAL}.",
        (block("sh", CURL) + FINAL).replace("\n", "\r\n"),
        f"I sent `{DRAFT}`.\n" + block("json", FINAL),
        block("json", FINAL) + "It was:\n" + block("json", DRAFT),
        block("js", FINAL),
        block('json title="ticket.json"', FINAL),
        f"```json{FINAL}```",
        f"````json\n{FINAL}\n````",
        block("json", '{"state": "closed", "fix": "```py\\npass\\n```"}'),
    ],
)
def test_the_block_that_is_meant_as_json_is_graded(output):
    assert states(output) == ["closed"]


@pytest.mark.parametrize("assertion", [check("json_valid"), check("format", "json")])
def test_other_blocks_neither_hide_nor_replace_the_json(assertion):
    assert result(block("sh", CURL) + block("json", FINAL), assertion) == "pass"
    assert result(block("sh", CURL), assertion) == "fail"
    assert result(block("python", "print(6 * 7)") + block("", "42"), assertion) == "fail"
    assert result(block("json", '{"state": 1,}') + block("", FINAL), assertion) == "fail"


def test_a_block_that_never_ends_is_not_in_the_json_format():
    assert result(f"```json\n{FINAL}", check("format", "json")) == "fail"


@pytest.mark.parametrize("output", ["Sorry, it broke.", '{"error": ', block("sh", CURL)])
def test_a_negated_path_needs_json(output):
    no_error = check("json_path", path="error", negate=True)
    failed = scored(output, no_error)
    assert failed["result"] == "fail" and "JSON" in failed["message"]
    assert result(FINAL, no_error) == "pass"
    assert result(output, check("json_valid", negate=True)) == "pass"


@pytest.mark.parametrize(
    ("output", "is_table"),
    [
        ("| Size | Price |\n|---|---|\n| S | 5 |", True),
        ("Size | Price\n--- | ---\nS | 5", True),
        ("| Size |\r\n|:-:|\r\n| S |", True),
        ("Prices:\n  | Size | Price |\n  | :-- | --: |  \n", True),
        ("Home | Help | Contact", False),
        ("Prices\n------\nS | 5", False),
        ("Run ls | wc\n--\nAnn", False),
        ("a\n|\nb", False),
    ],
)
def test_a_table_is_markdown_and_not_plain_text(output, is_table):
    results = [result(output, check("format", each)) for each in ("markdown", "plain_text")]
    assert results == (["pass", "fail"] if is_table else ["fail", "pass"])
