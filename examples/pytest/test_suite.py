"""Each case of a suite as a test of its own."""

import warnings
from pathlib import Path

import pytest

import canary

SUITE = canary.load(Path(__file__).parents[1] / "support-bot" / "canary.toml")


def key_of(case):
    return f"{case['provider']}/{case['case']}"


# Given no outputs to score and no judge, a run calls nothing, and still lists every case.
KEYS = [key_of(case) for case in canary.run(SUITE, outputs=[], judge="none")["results"]]


@pytest.fixture(scope="module")
def run(request):
    """One run of the cases that pytest selected."""
    tests = [item for item in request.session.items if item.parent is request.node]
    keys = [test.callspec.params["key"] for test in tests if test.originalname == "test_case"]
    result = canary.run(SUITE, k=keys, max_workers=4)
    for text in result["warnings"]:
        warnings.warn(text, stacklevel=1)
    return result


@pytest.mark.parametrize("key", KEYS)
def test_case(run, key):
    (case,) = (case for case in run["results"] if key_of(case) == key)
    findings = [finding for finding in run["findings"] if finding["key"] == key]
    counts = {"ok": int(case["passed"]), "failed": int(not case["passed"])}
    alone = run | counts | {"verdict": case["verdict"], "results": [case], "findings": findings}
    if case["verdict"] == "block":
        pytest.fail(canary.render(alone, "console"), pytrace=False)
    if case["verdict"] == "warn":  # a check was skipped, or one of low severity failed
        pytest.xfail(canary.render(alone, "console"))
