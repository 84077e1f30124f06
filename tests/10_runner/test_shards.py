"""`--shard`, and `report` on several runs."""

import json
import random

import pytest
from support import (
    ROOT,
    app_that_says,
    case,
    check,
    found,
    json_lines,
    noisy_answers,
    provider,
    rows_of,
    suite,
)

import canary

HAS_A = check("contains", "a")
FILES = ["1.json", "2.json", "3.json"]


@pytest.fixture(autouse=True)
def in_the_project(project, monkeypatch):
    monkeypatch.chdir(project.folder)


def cases(*prompts):
    return [case(HAS_A, name=f"case-{n}", prompt=prompt) for n, prompt in enumerate(prompts)]


@pytest.fixture
def save(project, capsys):
    """Saves a command's run whatever its verdict, and gives it."""

    def run(file, *arguments):
        assert canary.main([*arguments, "--save", file]) in (0, 1), capsys.readouterr().err
        capsys.readouterr()
        return json.loads(project.read(file))

    return run


@pytest.fixture
def shards(save):
    def run(*arguments):
        return [save(file, *arguments, "--shard", f"{n}/3") for n, file in enumerate(FILES, 1)]

    return run


def timeless(run):
    results = [(r["provider"], r["case"], r["verdict"], r["output"]) for r in run["results"]]
    return results, sorted(found(run)), run["verdict"], run["spend"], sorted(run.keys())


@pytest.mark.parametrize(("size", "count"), [(1, 1), (10, 3), (50, 7), (7, 14)])
def test_shards_are_even_have_each_case_once_and_do_not_depend_on_order(size, count):
    providers = [provider("echo") | {"label": label} for label in "xy"]
    data = suite(*cases(*"a" * size), providers=providers)
    shuffled = data | {"cases": random.Random(0).sample(data["cases"], size)}

    def dealt(given):
        runs = (canary.run(given, shard=f"{n + 1}/{count}") for n in range(count))
        return [sorted((r["provider"], r["case"]) for r in run["results"]) for run in runs]

    parts = dealt(data)
    assert parts == dealt(shuffled) and max(map(len, parts)) - min(map(len, parts)) <= 1
    assert len({key for part in parts for key in part}) == sum(map(len, parts)) == 2 * size


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "1/0", "a/b", "-1/2", "1/3"])
def test_a_shard_that_cannot_be_is_bad_input(project, cli, shard):
    said = cli("run", project.file_for(suite(*cases("a", "a"))), f"--shard={shard}", status=2).err
    assert "i from 1 to n" in said or "2 cases cannot fill 3 shards" in said


@pytest.mark.parametrize("flags", [[], ["--strict"], ["-k", "case-1"]])
def test_merged_in_any_order_they_are_the_whole_run(project, save, shards, flags):
    file = project.file_for(suite(*cases("a", "b", "a {x}", *"a" * 10, "b")))
    parts = shards("run", file, *flags)
    assert f"shard 1/3, {len(parts[0]['results'])} of" in canary.render(parts[0], "console")
    merged = save("all.json", "report", *FILES[::-1])
    assert timeless(merged) == timeless(save("whole.json", "run", file, *flags))


def test_a_missing_or_repeated_shard_is_no_verdict(project, cli, shards, save):
    file = project.file_for(suite(*cases(*"aaaa")))
    first, *_ = shards("run", file)
    assert "missing shard 2/3, shard 3/3" in cli("report", "1.json", status=2).err
    assert "1.json: repeats shard 1/3" in cli("report", *FILES, "1.json", status=2).err
    save("whole.json", "run", file)
    assert "the number of shards differs" in cli("report", *FILES, "whole.json", status=2).err
    project.write("1.json", first | {"results": first["results"][1:]})
    assert "do not hold the number of cases" in cli("report", *FILES, status=2).err


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        ({"suite.json": lambda text: text.replace('"days"', '"day"')}, [], "the suite, or a file"),
        ({"app.py": lambda text: text + "\n# newer"}, [], "the suite, or a file"),
        ({"b.json": lambda text: text.replace("2 days", "9 days")}, [], "the baseline"),
        ({}, ["--cost-drift", "1"], "the baseline, --cost-drift"),
        ({}, ["--repeat", "2"], "--repeat"),
        ({}, ["--shard", "3/4"], "the number of shards"),
        ({"suite.json": lambda text: text.replace("\n", "\r\n")}, [], ""),
    ],
)
def test_shards_must_be_of_one_suite_app_and_baseline(
    project, cli, shards, save, change, flags, cause
):
    file = project.file_for(app_that_says(project, noisy_answers(0, 4), check("contains", "days")))
    cli("record", file, "--baseline", "b.json")
    shards("check", file, "--baseline", "b.json")
    for name, edit in change.items():
        project.write(name, edit(project.read(name)).encode())
    save("3.json", "check", file, "--baseline", "b.json", "--shard", "3/3", *flags)
    assert cause in cli("report", *FILES, status=2 if cause else 0).err


@pytest.mark.parametrize(("share", "verdict"), [("0.6", "warn"), ("0.7", "block")])
def test_a_threshold_is_of_the_whole_suite(project, save, shards, share, verdict):
    file = project.file_for(suite(*cases(*"baabaa")))
    parts = shards("run", file, "--threshold", share)
    assert [(part["failed"], part["verdict"]) for part in parts[:2]] == [(2, verdict), (0, "pass")]
    assert save("all.json", "report", *FILES)["verdict"] == verdict


def outputs_file(project, name, answers):
    return project.write(name, json_lines(rows_of({key: tuple(answers[key]) for key in answers})))


def test_the_suite_wide_tests_run_once_and_need_no_baseline_file(project, cli, shards, save):
    old, new = noisy_answers(1, 30), noisy_answers(2, 30, words=(18, 36))
    new["case-7"] = [text.replace("9 days", "90 days") for text in new["case-7"]]
    file = project.file_for(suite(*(case(name=name) for name in old)))
    cli("record", file, "--outputs", outputs_file(project, "old.jsonl", old))
    del new["case-29"]
    file = project.file_for(suite(*(case(name=name) for name in new)))
    command = "check", file, "--outputs", outputs_file(project, "new.jsonl", new)
    whole, parts = save("whole.json", *command), shards(*command)
    assert not any(finding["key"] == "" for part in parts for finding in part["findings"])
    named = save("named.json", "report", *FILES, "--baseline", ".canary/baseline.json")
    (project.folder / ".canary" / "baseline.json").unlink()
    merged = save("all.json", "report", *FILES)
    assert timeless(merged) == timeless(named) == timeless(whole)
    assert {"length", "number", "gone"} <= {finding["kind"] for finding in merged["findings"]}
    assert save("again.json", "report", "all.json")["findings"] == merged["findings"]


def test_a_shards_part_of_the_baseline_is_masked(project, cli, shards):
    answers = dict.fromkeys("abc", "Ask jane.doe@example.org.")
    cli("record", project.file_for(app_that_says(project, answers)))
    parts = shards("check", project.file_for(app_that_says(project, answers, check("no_pii"))))
    assert "comparison" in parts[0]["shard"] and "jane.doe" not in json.dumps(parts)


def test_the_frozen_shards_of_a_check_merge(cli):
    files = sorted((ROOT / "tests" / "formats" / "run-1-shards").glob("*.json"))
    merged = json.loads(cli("report", *files, "--json", status=1).out)
    assert [result["case"] for result in merged["results"]] == ["refund", "shipping", "contact"]
    assert found(merged) == ["30 became 3"]


def test_recording_shards_fills_one_baseline(project, cli, shards):
    file = project.file_for(suite(*cases(*"aaaa")))
    shards("record", file)
    assert "no drift" in cli("check", file).out


def test_runs_of_other_cases_merge_too(project, cli, save):
    for name, prompt in [("one", "a"), ("two", "b")]:
        file = project.file_for(suite(case(HAS_A, name=name, prompt=prompt), name=name))
        save(f"{name}.json", "run", file)
    merged = save("all.json", "report", "one.json", "two.json")
    assert (merged["suite"], merged["ok"], merged["failed"]) == ("one + two", 1, 1)
    assert "repeats echo/one" in cli("report", "one.json", "all.json", status=2).err
    save("recorded.json", "record", file)
    assert "the command differs" in cli("report", "one.json", "recorded.json", status=2).err
