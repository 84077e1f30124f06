"""The baseline file: how `record` writes it, and which others `check` and `report` open."""

import json
import os
import random
import shutil
import tempfile
import time

import pytest
from servers import chat
from support import ROOT, app_that_says, case, check, found, provider, script, suite

import canary

BASELINE = ".canary/baseline.json"
FORMATS = ROOT / "tests" / "formats"
ANSWERS = {"refund": "You have 30 days.", "price": "It costs $49.", "ja": "返品できます。"}


def stored(project, name="canary"):
    cases = json.loads(project.read(BASELINE))["suites"][name]["cases"]
    return {f"{each['provider']}/{each['case']}": each["samples"] for each in cases}


def test_record_then_check_is_green_and_says_what_it_did(either):
    data = app_that_says(either, ANSWERS)
    assert f"recorded 15 samples of 3 cases in {BASELINE}" in either.record(data).stdout
    said = either.cli("check", "suite.json", "--strict", status=0).stdout
    assert f"no drift from {BASELINE}, in 3 samples" in said


def test_the_file_is_readable_and_has_equal_samples_once(bare):
    bare.record(app_that_says(bare, ANSWERS), "--repeat", 4)
    assert stored(bare)["python/ja"] == [{"output": "返品できます。", "count": 4}]
    assert '"output": "返品できます。"' in bare.read(BASELINE)
    assert bare.read(BASELINE).endswith("}\n")


def test_the_same_samples_give_the_same_bytes_in_any_order(bare):
    def calling(**args):
        return {"output": "", "tool_calls": [{"name": "find", "args": args}]}

    answers = ANSWERS | {"mixed": list("abcab"), "tool": calling(a=1, b=2)}
    bare.record(app_that_says(bare, answers))
    first = bare.read(BASELINE)
    answers |= {"mixed": list("cbbaa"), "tool": calling(b=2, a=1)}
    bare.record(app_that_says(bare, dict(reversed(answers.items()))), "--max-workers", 4)
    assert bare.read(BASELINE) == first


@pytest.mark.parametrize(
    "fault", [{"error": "the database is down"}, {"finish_reason": "length"}], ids=str
)
def test_one_errored_sample_keeps_the_old_baseline(bare, fault):
    bare.record(app_that_says(bare, ANSWERS))
    before = bare.read(BASELINE)
    data = app_that_says(bare, ANSWERS | {"price": ["a", "b", {"output": "c", **fault}, "d", "e"]})
    said = bare.record(data, status=1).stdout
    assert fault.get("error", "cut off") in said
    assert "nothing was recorded" in said
    assert bare.read(BASELINE) == before


def test_strict_records_no_failed_check(bare):
    bare.record(app_that_says(bare, ANSWERS, check("contains", "30")), "--strict", status=1)
    assert not (bare.folder / BASELINE).exists()


def test_record_k_accepts_one_change_and_keeps_the_rest(bare):
    bare.record(app_that_says(bare, ANSWERS))
    data = app_that_says(bare, ANSWERS | {"refund": "You have 14 days.", "price": "It costs $490."})
    assert "and kept 2" in bare.record(data, "-k", "refund").stdout
    assert found(bare.check(data)) == ["49 became 490"]
    assert bare.check(data, "-k", "refund")["findings"] == []


def test_a_case_that_has_gone_warns_and_a_new_one_blocks(bare):
    bare.record(app_that_says(bare, ANSWERS))
    data = app_that_says(bare, {"refund": ANSWERS["refund"]})
    said = bare.cli(
        "check", bare.file_for(data), "--md", "m.md", "--junit", "j.xml", status=0
    ).stdout
    for report in (said, bare.read("m.md"), bare.read("j.xml")):
        assert "python/ja, python/price: is in the baseline, but no longer in the suite" in report
    bare.cli("check", "suite.json", "--strict", status=1)
    (drift,) = bare.check(app_that_says(bare, ANSWERS | {"new": "Hello."}))["drifts"]
    assert (drift["key"], drift["kind"], drift["verdict"]) == ("python/new", "missing", "block")


def test_two_suites_share_a_file(bare):
    files = [bare.write(f"{n}.json", suite(case(prompt=n), name=n)) for n in "abcdef"]
    processes = [bare.start("record", file) for file in files]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0] * 6
    assert [bare.check(file)["verdict"] for file in files] == ["pass"] * 6
    assert "no baseline of 'g', only of 'a'" in bare.refuse(
        suite(case(), name="g"), command="check"
    )


def test_two_suites_of_one_name_do_not_erase_each_other_but_one_may_move(bare):
    bare.record(bare.write("a.json", suite(case())))
    before = bare.read(BASELINE)
    other = bare.write("b.json", suite(case(prompt="other")))
    assert "is that of a.json" in bare.refuse(other, command="record")
    assert bare.read(BASELINE) == before
    assert "the baseline was recorded from a.json" in bare.check(other)["notes"]
    (bare.folder / "a.json").unlink()
    bare.record(other)


def test_two_providers_of_one_kind_need_labels_and_are_then_kept_apart(bare):
    twins = [provider("fixture", default=text) for text in ("It is 1.", "It is 2.")]
    assert "duplicate provider" in bare.refuse(suite(case(), providers=twins), command="record")
    data = suite(case(), providers=[twin | {"label": str(n)} for n, twin in enumerate(twins)])
    bare.record(data)
    assert bare.check(data)["findings"] == []


def test_a_model_swap_is_compared_case_by_case(either, server):
    server.will(chat("You have 30 days."))
    old, new = (suite(case(), on=server.model(model=name)) for name in ("gpt-4o-mini", "gpt-4o"))
    either.record(old)
    run = either.check(new)
    assert found(run, "block") == ["cost rose 16.7 times, from $0.00075 to $0.0125"]
    assert found(run, "warn") == [
        "openai:gpt-4o is compared with the baseline of openai:gpt-4o-mini"
    ]
    either.record(new, "-k", "c")
    assert list(stored(either)) == ["openai:gpt-4o/c"]


def test_swapped_models_find_their_vendors_and_an_added_one_is_missing(bare):
    def on(*labels):
        texts = {label: f"It is {len(label.partition(':')[0])}." for label in labels}
        providers = [provider("fixture", default=texts[name]) | {"label": name} for name in labels]
        return suite(case(), providers=providers)

    bare.record(on("a:1", "bb:1"))
    assert bare.check(on("bb:2", "a:2"))["passed"]
    drifts = bare.check(on("a:1", "a:2", "bb:1"))["drifts"]
    assert [(drift["key"], drift["kind"]) for drift in drifts] == [("a:2/c", "missing")]


def test_a_reply_that_may_be_truncated_still_drifts_when_it_is(bare, server):
    data = suite(case(), on=server.model(allow_truncated=True))
    bare.record(data)
    server.will(chat(finish="length"))
    assert found(bare.check(data), "block") == ["cut off"]


def test_no_secret_reaches_the_baseline(bare):
    data = suite(case(), on=script("import os; print(os.environ['BOT_API_KEY'])"))
    bare.record(data, "--repeat", 1, env={"BOT_API_KEY": "first-secret-value"})
    assert "first-secret-value" not in bare.read(BASELINE)
    assert bare.check(data, env={"BOT_API_KEY": "second-secret-value"})["findings"] == []


def test_a_kill_at_any_moment_leaves_the_old_baseline_or_the_new(bare):
    def saying(word):
        return suite(*(case(name=str(n), prompt=word * 2000) for n in range(100)))

    versions = []
    for word in ("new ", "old "):
        bare.record(saying(word), "--repeat", 1)
        versions.append(bare.read(BASELINE))
    folder, generator = bare.folder / ".canary", random.Random(0)
    for _ in range(6):
        bare.write(BASELINE, versions[1].encode())
        before = set(os.listdir(folder)), (bare.folder / BASELINE).stat().st_mtime_ns
        with bare.start("record", bare.file_for(saying("new ")), "--repeat", 1) as process:
            # Wait for the first sign of writing, so that the kill lands in the midst of it.
            while process.poll() is None and before == (
                set(os.listdir(folder)),
                (bare.folder / BASELINE).stat().st_mtime_ns,
            ):
                pass
            time.sleep(generator.uniform(0, 0.003))
            process.kill()
        assert bare.read(BASELINE) in versions


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_a_baseline_under_dev_is_replaced_and_not_written_over(bare):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = f"{folder}/baseline.json"
        bare.record(suite(case(prompt="first")), "--baseline", path)
        with open(path, encoding="utf-8") as old:
            bare.record(suite(case(prompt="second")), "--baseline", path)
            assert "first" in old.read()


def test_a_linked_baseline_stays_a_link(bare):
    (bare.folder / "link.json").symlink_to("real.json")
    bare.record(suite(case()), "--baseline", "link.json")
    assert (bare.folder / "link.json").is_symlink()
    assert bare.check(suite(case()), "--baseline", "real.json")["verdict"] == "pass"


def own_format(*cases):
    return {"format": "canary-baseline/1", "suites": {"canary": {"cases": list(cases)}}}


RECORDED = {"provider": "echo", "case": "c", "samples": [{"output": "hello"}]}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (
            '<<<<<<< HEAD\n{"cases": {}}\n=======\n{}\n>>>>>>> main\n',
            "b.json:1: holds merge conflict",
        ),
        ('{"format": "canary-baseline/1", "suites": {', "b.json:1: not valid JSON"),
        ({"format": "canary-baseline/2"}, "this version reads 'canary-baseline/1'"),
        ({"name": "my-package"}, "not a baseline"),
        ([], "not a baseline"),
        (own_format(RECORDED | {"samples": []}), "samples: the list is empty"),
        (own_format(RECORDED | {"samples": [{"output": "a", "count": 1e9}]}), "count: expected"),
        (own_format(RECORDED, RECORDED), "duplicate case 'echo/c'"),
        ({"cases": {"echo/c": {"cost_usd": 0}}}, "missing 'text'"),
    ],
)
@pytest.mark.parametrize("command", ["check", "record"])
def test_a_damaged_baseline_is_one_line_before_any_call(bare, server, command, content, words):
    before = bare.read(bare.write("b.json", content))
    said = bare.refuse(suite(case(), on=server.bot()), "--baseline", "b.json", command=command)
    assert (said.count("\n"), server.requests, bare.read("b.json")) == (1, [], before)
    assert words in said


def test_check_with_no_baseline_is_bad_input(bare):
    assert "no baseline yet. `record` writes one" in bare.refuse(suite(case()), command="check")


def test_a_report_never_replaces_the_baseline(bare):
    bare.record(suite(case()))
    for command in ("record", "check"):
        assert "already" in bare.refuse(suite(case()), "--save", BASELINE, command=command)


def test_a_baseline_as_windows_saves_it(bare):
    bare.record(app_that_says(bare, ANSWERS))
    bare.write(BASELINE, bare.read(BASELINE).replace("\n", "\r\n").encode("utf-8-sig"))
    assert bare.check("suite.json")["findings"] == []


def test_the_frozen_sample_of_the_format_opens_whole(bare):
    shutil.copytree(FORMATS / "baseline-1", bare.folder, dirs_exist_ok=True)
    flags = ["--baseline", "baseline.json", "--outputs", "outputs.jsonl"]
    assert "a baseline of 'frozen' (5 cases)" in bare.cli("validate", "baseline.json").stdout
    run = bare.check("suite.json", *flags)
    assert run["drifts"] == []
    assert run["notes"][-1].startswith("within noise: ")
    assert run["notes"][-1].endswith("(failed 1 of 3, against 1 of 3 in the baseline)")


def llm_canary_baseline(project, cases, name="another name"):
    entries = {key: {"text": text, "cost_usd": 0.01} for key, text in cases.items()}
    project.write(BASELINE, {"suite": name, "cases": entries})


def test_llm_canarys_baseline_is_held_to_its_threshold_and_the_report_says_so(bare):
    llm_canary_baseline(bare, {"python/a": "refund within 30 days", "python/b": "the same"})
    answers = {
        "a": {"output": "refund within 3 days", "cost_usd": 0.01},
        "b": {"output": "The same!", "cost_usd": 0.013},
    }
    run = bare.check(app_that_says(bare, answers))
    assert [(d["key"], d["kind"], d["message"]) for d in run["drifts"]] == [
        ("python/a", "output", "the similarity to the baseline is 0.75, below 0.8"),
        ("python/b", "cost", "cost rose 30%, from $0.01 to $0.013"),
    ]
    assert run["spend"]["calls"] == 2
    assert "is llm-canary's, so its similarity threshold of 0.8 applies" in run["notes"][1]
    assert bare.check("suite.json", "--similarity-threshold", 0.7, "--cost-drift", 0.5)["passed"]


def test_an_explicit_threshold_replaces_the_learnt_noise(bare):
    bare.record(app_that_says(bare, {"c": "refund within 30 days"}))
    data = app_that_says(bare, {"c": "refund within 3 days"})
    for threshold, verdict in [(0.75, "pass"), (0.76, "block")]:
        run = bare.check(data, "--similarity-threshold", threshold)
        assert (run["verdict"], run["spend"]["calls"]) == (verdict, 1)
        assert "--similarity-threshold is set" in run["notes"][1]


def test_llm_canarys_spelling_of_a_key_finds_its_case(project):
    names = ["True,1.5,None", "False,83,750", "['a', 'b'],{'k': True},a/b"]
    llm_canary_baseline(project, {f"echo:org/model/m[{name}]": "hello" for name in names})
    data = """
        providers: [{name: echo, model: org/model}]
        prompt: hello
        cases:
          - {name: m, matrix: {a: [true], b: [1.50], c: [null]}}
          - {name: m, matrix: {a: [no], b: [0123], c: [12:30]}}
          - {name: m, matrix: {a: [[a, b]], b: [{k: true}], c: [a/b]}}
    """
    assert project.check(data)["findings"] == []


def test_recording_over_llm_canarys_baseline_keeps_what_it_does_not_replace(bare):
    llm_canary_baseline(bare, {"echo/a": "hello", "echo/b": "goodbye"}, name="canary")
    data = suite(case(name="a"), case(name="b"))
    bare.record(suite(case(), name="second"))
    bare.record(data, "-k", "a")
    (drift,) = bare.check(data)["drifts"]
    assert (drift["key"], drift["kind"], drift["old"]) == ("echo/b", "output", "goodbye")
    bare.record(data)
    assert bare.check(data)["notes"] == [f"no drift from {BASELINE}, in 2 samples"]


def test_record_k_keeps_the_cases_of_an_llm_canary_baseline_of_any_name(bare):
    llm_canary_baseline(bare, {"echo/a": "goodbye", "echo/b": "hello"})
    bare.record(suite(case(name="a"), case(name="b")), "-k", "a")
    assert bare.check("suite.json")["findings"] == []


def test_a_saved_selection_has_lost_no_case(bare):
    bare.record(app_that_says(bare, ANSWERS))
    bare.run("suite.json", "-k", "price", "--save", "run.json")
    bare.cli("report", "run.json", "--baseline", BASELINE, "--strict", status=0)
    assert "need --baseline" in bare.cli("report", "run.json", "--cost-drift", 1, status=2).stderr


def test_report_compares_two_saved_runs(bare):
    for file, days in [("old.json", 30), ("new.json", 3)]:
        bare.run(
            app_that_says(bare, {"c": f"You have {days} days."}), "--save", file, "--repeat", 3
        )
    said = bare.cli("report", "new.json", "--baseline", "old.json", "--html", "r.html", status=1)
    assert "30 became 3" in said.stdout
    assert "30 became 3" in bare.read("r.html")
    assert found(bare.check("suite.json", "--baseline", "old.json")) == ["30 became 3"]
    bare.cli("report", "new.json", status=0)
    bare.cli("report", "new.json", "--strict", status=1)


def test_a_saved_check_keeps_its_verdict(bare):
    bare.record(app_that_says(bare, ANSWERS))
    bare.write("suite.json", app_that_says(bare, ANSWERS | {"price": "It costs $490."}))
    said = bare.cli("check", "suite.json", "--save", "run.json", status=1).stdout
    assert bare.cli("report", "run.json", status=1).stdout == said
    saved = json.loads(bare.read("run.json"))
    assert found(canary.gate(saved)) == ["49 became 490"]
    assert found(canary.gate(saved, bare.folder / BASELINE)) == ["49 became 490"]


def test_a_run_of_the_first_format_can_be_a_baseline_and_a_damaged_one_cannot(bare):
    frozen = FORMATS / "run-1.json"
    compared = json.loads(bare.cli("report", frozen, "--baseline", frozen, "--json").stdout)
    assert not any("diff" in finding for finding in compared["findings"])
    damaged = json.loads(frozen.read_text(encoding="utf-8"))
    damaged["results"][0]["samples"][0]["output"] = 7
    bare.write("damaged.json", damaged)
    for files in [("damaged.json", frozen), (frozen, "damaged.json")]:
        said = bare.cli("report", files[0], "--baseline", files[1], status=2).stderr
        assert "damaged.json: the saved run is damaged" in said
