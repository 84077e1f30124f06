"""Drift in the documents that an app retrieves."""

import json
import random

import pytest
from support import (
    ROOT,
    app_that_says,
    case,
    check,
    compare,
    found,
    noisy_answers,
    provider,
    run_of,
    suite,
)

import canary

pytestmark = pytest.mark.in_process

FROZEN = ROOT / "tests" / "formats" / "baseline-1" / "sources.json"
SWAPPED = "no longer retrieves `express`; now retrieves `standard`"


def finding(*ids, output="It ships soon."):
    return {"output": output, "sources": list(ids)}


def changes(gated):
    return [(each["kind"], each["verdict"], each["message"]) for each in gated["findings"]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (["express"], ["standard"], SWAPPED),
        (["faq", "express"], ["faq", "standard"], SWAPPED),
        (["express", "faq"], ["faq"], "no longer retrieves `express`"),
        (["express"], [], "no longer retrieves `express`"),
        (["faq"], ["faq", "express"], "now retrieves `express`"),
        ([], ["express"], "now retrieves `express`"),
    ],
)
def test_a_change_of_documents_blocks_though_the_answer_is_the_same(old, new, message):
    gated = compare({"c": finding(*old)}, {"c": finding(*new)})
    assert changes(gated) == [("sources", "block", message)]


def test_a_change_of_rank_or_of_a_documents_text_is_no_drift():
    old, new = finding({"id": "a", "text": "old"}, "b"), finding("b", {"id": "a", "text": "new"})
    assert changes(compare({"c": old}, {"c": new})) == []


def test_an_app_may_begin_to_report_sources_but_not_stop():
    silent, reporting = {"c": "It ships soon."}, {"c": finding("express")}
    assert changes(compare(silent, reporting)) == []
    assert found(compare(reporting, silent), "block") == ["no longer retrieves `express`"]


@pytest.mark.parametrize(("count", "blocks"), [(1, False), (2, False), (3, True), (5, True)])
def test_three_of_five_samples_must_show_it(count, blocks):
    new = [finding("standard")] * count + [finding("express")] * (5 - count)
    assert (compare({"c": finding("express")}, {"c": new})["verdict"] == "block") == blocks


def test_a_document_that_came_and_went_in_the_baseline_is_not_missed():
    old = [finding("faq", "express")] * 3 + [finding("faq")] * 2
    assert changes(compare({"c": old}, {"c": finding("faq")})) == []


def noisy_retrieval(seed):
    """Varied answers. Each case has its own first document, and two of four others by chance."""
    generator = random.Random(seed)
    return {
        name: [
            finding(name, *(f"{name}-{n}" for n in generator.sample(range(4), 2)), output=text)
            for text in texts
        ]
        for name, texts in noisy_answers(seed, cases=12).items()
    }


@pytest.mark.parametrize("seed", range(5))
def test_noise_in_the_lower_ranks_passes_and_the_loss_of_one_first_document_blocks(seed):
    old, new = run_of(noisy_retrieval(seed)), noisy_retrieval(seed + 100)
    assert found(canary.gate(run_of(new), old), "block") == []
    for answer in new["case-3"]:
        answer["sources"][0] = "standard"
    (message,) = found(canary.gate(run_of(new), old), "block")
    assert "no longer retrieves `case-3`" in message and "`standard`" in message


def test_check_draws_more_samples_to_confirm_it_and_record_accepts_it(project):
    project.record(app_that_says(project, {"a": finding("express"), "b": finding("faq")}))
    data = app_that_says(project, {"a": finding("standard"), "b": finding("faq")})
    assert found(project.check(data), "block") == [SWAPPED]
    assert SWAPPED in project.record(data, "--case", "a").stdout
    assert project.check(data)["findings"] == []


def test_a_change_in_an_earlier_turn_counts():
    def talk(first):
        def app(prompt, messages):
            return finding(first if prompt == "a" else "faq")

        turns = {"name": "c", "turns": [{"prompt": "a"}, {"prompt": "b"}]}
        return canary.run(suite(turns, on=provider("python", function=app)), repeat=5)

    assert found(canary.gate(talk("standard"), talk("express"))) == [SWAPPED]


def test_ignore_applies_to_ids_so_that_a_rebuilt_index_is_no_drift():
    old, new = (run_of({"c": finding(f"faq#{n}")}, ignore=[r"#\d+"]) for n in (1, 2))
    assert changes(canary.gate(new, old)) == []


def test_ids_that_are_masked_compare_as_equal(project):
    data = app_that_says(project, {"c": finding("jane.doe@example.org")}, check("no_pii"))
    project.record(data)
    assert "jane.doe" not in project.read(".canary/baseline.json")
    assert project.check(data)["findings"] == []


def test_the_baseline_keeps_ids_and_not_documents(project):
    answer = finding({"id": "express", "text": "Hidden."}, "faq")
    answer |= {"context": "Hidden.", "metadata": {"note": "Hidden."}}
    project.record(app_that_says(project, {"c": answer, "none": finding()}))
    (recorded,) = json.loads(project.read(".canary/baseline.json"))["suites"].values()
    assert [each["samples"] for each in recorded["cases"]] == [
        [finding("express", "faq") | {"count": 5}],
        [finding() | {"count": 5}],
    ]


def test_the_frozen_baseline_with_sources_opens_whole():
    same = {"c": finding("express", "faq"), "none": finding()}
    assert changes(canary.gate(run_of(same), FROZEN)) == []
    changed = {"c": finding("standard", "faq"), "none": finding("faq")}
    assert found(canary.gate(run_of(changed), FROZEN)) == [SWAPPED, "now retrieves `faq`"]


@pytest.mark.parametrize("sources", ["express", [{"id": "express"}]])
def test_a_baseline_with_damaged_sources_is_refused(project, sources):
    damaged = json.loads(FROZEN.read_bytes())
    next(iter(damaged["suites"].values()))["cases"][0]["samples"][0]["sources"] = sources
    flags = "--baseline", project.write("damaged.json", damaged)
    assert "sources" in project.refuse(suite(case()), *flags, command="check")


def test_documents_whose_ids_are_uuids_are_told_apart():
    old, new = (f"{digit * 8}-7c1e-4b6a-9d2f-0a1b2c3d4e5f" for digit in "ab")
    gated = compare({"c": finding(old)}, {"c": finding(new)})
    assert found(gated, "block") == [f"no longer retrieves `{old}`; now retrieves `{new}`"]
