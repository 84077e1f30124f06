"""Each case of a suite as a test of its own."""

from pathlib import Path

import pytest

import canary

SUITE = canary.load(Path(__file__).parents[1] / "support-bot" / "canary.toml")


def key_of(case):
    return f"{case['provider']}/{case['case']}"


# Given no outputs to score, a run calls no provider, and still lists every case.
KEYS = [key_of(case) for case in canary.run(SUITE, outputs=[])["results"]]


@pytest.fixture(scope="module")
def run(request):
    """One run of the cases that pytest selected. `strict`, so that a skipped check is no pass."""
    tests = [item for item in request.session.items if item.parent is request.node]
    keys = [test.callspec.params["key"] for test in tests if test.originalname == "test_case"]
    return canary.run(SUITE, k=keys, strict=True, max_workers=4)


@pytest.mark.parametrize("key", KEYS)
def test_case(run, key):
    (case,) = (case for case in run["results"] if key_of(case) == key)
    # A finding with no key is about the whole suite.
    if findings := [finding for finding in run["findings"] if finding["key"] in (key, "")]:
        alone = run | {"results": [case], "findings": findings, "ok": 0, "failed": 1}
        pytest.fail(canary.render(alone, "console"), pytrace=False)
