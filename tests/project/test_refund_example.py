"""The example of an agent with a simulated user and a fault. test_docs.py runs its README."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT, found


@pytest.fixture
def env(project):
    """Copy the example, serve its model, and yield the environment that its agent needs."""
    shutil.copytree(ROOT / "examples" / "refund-chat", project.folder, dirs_exist_ok=True)
    # A seed fixes the order of the model's questions.
    source = "import random, runpy; random.seed(1); runpy.run_path('model.py', run_name='__main__')"
    command = [sys.executable, "-S", "-c", source, "0"]
    with subprocess.Popen(command, cwd=project.folder, stdout=subprocess.PIPE, text=True) as model:
        try:
            yield {"OPENAI_BASE_URL": model.stdout.readline().strip()}
        finally:
            model.kill()


def test_the_agent_asks_in_either_order_and_passes(project, env):
    run = project.run("canary.toml", "--strict", "--case", "refund", "--repeat", 3, env=env)
    openings = {sample["turns"][0]["output"] for sample in run["results"][0]["samples"]}
    assert (run["verdict"], openings) == (
        "pass",
        {"What is your PIN?", "What is your order number?"},
    )


def test_only_the_fault_catches_the_second_version(project, env):
    env["AGENT_PROMPT"] = "prompt-upbeat.txt"
    run = project.run("canary.toml", "--strict", env=env)
    assert [each["case"] for each in run["results"] if not each["passed"]] == ["tool-fails"]
    assert found(run) == ["not_contains: the reply has 'is refunded'"]
