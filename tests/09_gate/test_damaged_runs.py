"""The API reports a damaged run as bad input, as the commands do."""

import contextlib
import copy

import pytest
from support import FINE, failing, run_of

import canary

USES = {
    "gate": lambda run, whole: canary.gate(run),
    "compare": lambda run, whole: canary.gate(run, whole),
    "as-baseline": lambda run, whole: canary.gate(whole, run),
    "explain": lambda run, whole: canary.explain(run),
    **{
        name: lambda run, whole, name=name: canary.render(run, name)
        for name in ("console", "junit", "md", "html")
    },
}


def levels(run):
    result = run["results"][0]
    sample = result["samples"][0]
    return [run, run["spend"], run["findings"][0], result, sample, sample["assertions"][0]]


@pytest.mark.parametrize("use", USES)
def test_a_missing_or_mistyped_key_raises_nothing_but_spec_error(use):
    whole = run_of({"c": failing(1, of=2)}, FINE)
    for depth, level in enumerate(levels(whole)):
        for key in level:
            missing, mistyped = copy.deepcopy(whole), copy.deepcopy(whole)
            del levels(missing)[depth][key]
            levels(mistyped)[depth][key] = [None]
            for run in (missing, mistyped):
                with contextlib.suppress(canary.SpecError):
                    USES[use](run, whole)


def test_a_run_with_no_samples_or_no_spend_is_refused():
    whole = run_of({"c": failing(0)}, FINE)
    run = copy.deepcopy(whole)
    del run["results"][0]["samples"], run["spend"]
    for use in ("compare", "console"):
        with pytest.raises(canary.SpecError, match="damaged"):
            USES[use](run, whole)
