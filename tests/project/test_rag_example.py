"""The example of a streaming RAG service. test_docs.py runs its README."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import model
from support import ROOT, fake, found, outputs

SWAPPED = "no longer retrieves `express-shipping`; now retrieves `standard-shipping`"


@contextlib.contextmanager
def bot(project, **variables):
    """Serve a copy of the example, and yield the environment that its suite needs."""
    shutil.copytree(ROOT / "examples" / "rag-bot", project.folder, dirs_exist_ok=True)
    command = [sys.executable, "-S", project.folder / "bot.py", "--serve", "0"]
    env = os.environ | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield {"BOT_URL": process.stdout.readline().strip()}
        finally:
            process.kill()


def test_the_answers_vary_and_a_lost_document_is_caught_and_named(either):
    with bot(either) as env:
        either.record("canary.toml", "--strict", env=env)
        cases = json.loads(either.read(".canary/baseline.json"))["suites"]["rag-bot"]["cases"]
        assert sum(len(each["samples"]) for each in cases) > 2 * len(cases)
        assert either.check("canary.toml", env=env)["passed"]
        (either.folder / "documents" / "express-shipping.md").unlink()
        run = either.check("canary.toml", env=env)
    assert SWAPPED in found(run, "block")
    assert [each["case"] for each in run["results"] if not each["passed"]] == ["express"]


def test_a_model_is_given_the_documents_and_its_failure_is_an_error(project, server):
    key, flags = fake(30), ("--case", "warranty")
    events = list(model.chat_events(model.chat_reply("m", "It lasts 2 years.", "id"), {}))
    server.will(model.stream(*events), model.stream(*events[:2]))
    variables = {"BOT_MODEL_URL": f"{server.url}/v1", "BOT_MODEL": "m", "BOT_MODEL_API_KEY": key}
    with bot(project, **variables) as env:
        run = project.run("canary.toml", "--strict", *flags, env=env)
        assert (run["verdict"], outputs(run)) == ("pass", ["It lasts 2 years."])
        assert "a warranty of 2 years" in server.last.json["messages"][0]["content"]
        assert server.last.headers["authorization"] == f"Bearer {key}"
        (error,) = found(project.run("canary.toml", *flags, env=env))
        assert "the model's stream broke off" in error
