"""The manual's code blocks, and a shell that runs them as a reader would."""

import contextlib
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from support import ROOT, eventually

PAGES = [
    "README.md",
    *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("docs/*.md"))),
    *(str(path.relative_to(ROOT)) for path in sorted(ROOT.glob("examples/*/README.md"))),
]
# The port that a command listens on by default, and how to ask for another.
SERVICES = {
    r"canary\.py serve": ("8080", "--port 8080"),
    r"canary\.py proxy": ("8090", "--port 8090"),
    r"gunicorn": ("8080", ""),
    r"(bot|model)\.py --serve": ("8000", ""),
}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def commands(block):
    return block.replace("\\\n", "").splitlines()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return str(taken.getsockname()[1])


def answers(port):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)) as link:
        try:
            link.request("GET", "/healthz")
            return bool(link.getresponse().read())
        except ConnectionError:
            return False


class Shell(contextlib.ExitStack):
    """`replace` has what stands for each placeholder. A service gets a free port."""

    def __init__(self, folder, replace=(), **env):
        super().__init__()
        self.folder = folder
        self.replace = dict(replace)
        self.ports = {}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = os.environ | {"PATH": path} | env

    def filled(self, text):
        text = re.sub(r"\b80\d0\b", lambda port: self.ports.get(port[0], port[0]), text)
        for old, new in self.replace.items():
            text = text.replace(old, str(new))
        return text

    def start(self, line):
        process = subprocess.Popen(
            ["bash", "-c", self.filled(line)],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            start_new_session=True,
        )
        self.enter_context(process)
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    def serve(self, line, port, flag):
        self.ports[port] = free_port()
        process = self.start(f"{line} {flag}")
        eventually(lambda: answers(self.ports[port]) or process.poll() is not None, 60)
        assert process.poll() is None, process.stdout.read()
        return process

    def run(self, line, status=0):
        """What a line printed. A service is stopped once it answers, unless it ends in `&`."""
        command = re.sub(r" +# .*", "", line)
        if command.startswith("export "):
            self.env |= dict(each.split("=") for each in self.filled(command).split()[1:])
            return ""
        if service := next((SERVICES[each] for each in SERVICES if re.search(each, command)), None):
            process = self.serve(command.removesuffix("&"), *service)
            if command.endswith("&"):
                return ""
            os.killpg(process.pid, signal.SIGTERM)
        else:
            process = self.start(command)
        printed = process.communicate(timeout=120)[0]
        assert process.returncode == status and "Traceback" not in printed, f"{line}\n{printed}"
        return printed
