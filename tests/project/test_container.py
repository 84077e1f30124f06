"""examples/docker, and an agent in a container. Both are opt-in: see docs/development.md."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from manual import Shell, answers, blocks, commands, free_port
from servers import chat
from support import CANARY, ROOT, Client, case, check, eventually, outputs, suite, tool

FOLDER = ROOT / "examples" / "docker"
DOCKERFILE = (FOLDER / "Dockerfile").read_text()
BUILD, _ = commands(blocks("examples/docker/README.md", "sh")[0])
ROOTFS = os.getenv("CANARY_TEST_ROOTFS")


def test_the_image_has_the_extras_that_the_file_asks_for():
    header = re.search(r"^# dependencies = (.*)", CANARY.read_text(encoding="utf-8"), re.M)[1]
    assert re.findall(r'"(\w+>=[\d.]+)"', DOCKERFILE) == json.loads(header)


def test_compose_serves_the_server_on_8080_with_its_data_in_a_volume():
    command = [tool("docker-compose"), "--file", FOLDER / "compose.yaml", "config", "--format=json"]
    service = json.loads(subprocess.check_output(command))["services"]["server"]
    build, (port,), (volume,) = service["build"], service["ports"], service["volumes"]
    assert Path(build["context"], build["dockerfile"]) == FOLDER / "Dockerfile"
    assert f" AS {build['target']}\n" in DOCKERFILE and f"VOLUME {volume['target']}\n" in DOCKERFILE
    assert (port["published"], port["target"], volume["type"]) == ("8080", 8080, "volume")


class Images:
    """buildah, with a store of its own, and a stand-in for the base image. It ignores an image's
    entry point, command and health check, so `command_for` reads them."""

    def __init__(self, shell):
        self.shell = shell
        self.buildah = f"buildah --root {shell.folder}/s --runroot {shell.folder}/r"
        self.buildah += " --storage-driver vfs"
        base = self.do("from scratch")
        self.do(f"add --quiet {base} {ROOTFS} /")
        self.do(f"add --quiet {base} {sys.prefix}/wheels /wheels")
        self.do(f"run {base} -- ln -sf /usr/bin/python3 /usr/local/bin/python")
        pip = "--env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels --env PIP_BREAK_SYSTEM_PACKAGES=1"
        self.do(f"config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin {pip} {base}")
        self.do(f"commit --quiet --rm {base} {re.search(r'FROM (python:[^ ]+)', DOCKERFILE)[1]}")

    def do(self, arguments, status=0):
        return self.shell.run(f"{self.buildah} {arguments}", status).strip()

    def build(self, target):
        line = BUILD.replace("docker build", f"{self.buildah} build --pull-never --format docker")
        self.shell.run(f"cd {ROOT} && {line.replace('bare', target)}")
        self.config = json.loads(self.do("inspect --type image canary"))["Docker"]["config"]
        self.container = self.do("from --pull-never canary")

    def command_for(self, work, argv):
        return f"{self.buildah} run --volume {work}:/work {self.container} -- {shlex.join(argv)}"


@pytest.mark.skipif(not ROOTFS, reason="CANARY_TEST_ROOTFS is not set")
def test_both_targets_build_and_run_as_their_user(tmp_path):
    work = shutil.copytree(ROOT / "examples" / "support-bot", tmp_path / "w")
    (work / "canary.py").write_text("raise SystemExit('the wrong copy')")
    (work / "pack.json").write_text(json.dumps(suite(case(prompt="{}"), packs="json-api")))
    with Shell(tmp_path, BUILDAH_ISOLATION="chroot") as shell:
        images = Images(shell)

        def inside(*argv, status=0):
            return shell.run(images.command_for(work, argv), status)

        images.build("bare")
        assert inside("id", "-u") == "1000\n"
        assert inside(*images.config["Entrypoint"], "run").endswith("5 passed, 0 failed\n")
        inside(*images.config["Entrypoint"], "run", "pack.json", "--strict")
        assert "needs Bottle" in inside(*images.config["Entrypoint"], "serve", status=2)

        images.build("server")
        assert (inside("id", "-u"), images.config["Volumes"]) == ("1000\n", {"/data": {}})
        port = shell.ports["8080"] = free_port()
        _, *health = images.config["Healthcheck"]["Test"]
        serve = images.command_for(work, images.config["Entrypoint"] + images.config["Cmd"])
        tokens = set()
        for runs in (1, 2):
            inside("sh", "-c", '"$@" 2> /dev/null', "sh", *health, status=1)
            server = shell.start(f"exec {serve}")
            eventually(lambda: answers(port), 60)
            inside(*health)
            tokens.add(token := server.stdout.readline().split()[1])
            client = Client(f"http://127.0.0.1:{port}", authorization=f"Bearer {token}")
            assert client.ok("POST", "/api/runs", suite(case()))["id"] == runs
            assert len(tokens) == 1
            server.terminate()
            eventually(lambda: not answers(port))


@pytest.mark.skipif(not ROOTFS, reason="CANARY_TEST_ROOTFS is not set")
def test_an_agent_in_a_container_is_recorded_replayed_and_traced(project, server):
    (text,) = (each for each in blocks("docs/providers.md", "yaml") if "buildah run" in each)
    function = {"name": "issue_refund", "arguments": '{"order": "1001", "pin": "4821"}'}
    asks = chat(None, "tool_calls", tool_calls=[{"id": "1", "function": function}])
    server.will(asks, chat("It is refunded."))
    refunds = case(check("trace", {"required_tools": ["issue_refund"]}), prompt="It's $5; `id`")
    with Shell(project.folder, BUILDAH_ISOLATION="chroot") as shell:
        images = Images(shell)
        images.do(
            f"from --pull-never --name my-agent {re.search(r'FROM (python:[^ ]+)', DOCKERFILE)[1]}"
        )
        images.do(f"add --quiet my-agent {ROOT}/examples/refund-chat /app")
        data = suite(refunds) | yaml.safe_load(text.replace("buildah", images.buildah))
        env = {"BUILDAH_ISOLATION": "chroot", "OPENAI_BASE_URL": f"{server.url}/v1"}
        for flag in ("--record-calls", "--replay-calls"):
            run = project.run(data, flag, "calls.jsonl", "--strict", env=env)
            assert (run["verdict"], outputs(run)) == ("pass", ["It is refunded."])
            assert len(server.requests) == 2
        assert server.last.json["messages"][1]["content"] == refunds["prompt"]

        traced = """
            import os
            with open(os.environ["CANARY_TRACE"], "w") as file:
                file.write('[{"type": "tool_call", "tool": "issue_refund"}]')
            print("Traced.")
        """
        images.do(f"add --quiet my-agent {project.write('agent.py', traced)} /app/agent.py")
        run = project.run(data, "--strict", env=env)
        assert (run["verdict"], outputs(run)) == ("pass", ["Traced."])
