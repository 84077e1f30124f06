"""What is written for Windows, as far as another system can imitate it."""

import _thread
import ctypes
import errno
import io
import json
import ntpath
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
from support import case, check, found, is_running, only, provider, script, suite

import canary

JAPANESE = "返品は30日以内です 🙂"


@pytest.fixture
def windows(monkeypatch):
    """Gives the options with which commands were started."""
    started, popen = [], subprocess.Popen

    def start(*arguments, creationflags=0, **options):
        started.append({"argv": arguments[0], "creationflags": creationflags, **options})
        return popen(*arguments, **options)

    canary.run(suite(case(), on=script("")))  # its imports must see the real platform
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
    monkeypatch.setattr(subprocess, "Popen", start)
    return started


@pytest.mark.parametrize(
    ("line", "argv"),
    [
        (r"C:\app\bot.exe .\in\new.txt", [r"C:\app\bot.exe", r".\in\new.txt"]),
        (
            r'"C:\Program Files\bot.exe" \\host\share',
            [r"C:\Program Files\bot.exe", r"\\host\share"],
        ),
        (r"""no-bot "say(\"a\")" 'b\c' """, ["no-bot", 'say("a")', r"b\c"]),
        (r'no-bot "C:\a\\" "D:\\"', ["no-bot", "C:\\a\\", "D:\\"]),
    ],
)
def test_a_command_keeps_its_backslashes_and_has_a_group_of_its_own(windows, line, argv):
    canary.run(suite(case(), on=provider("command", cmd=line)))
    assert [(each["argv"], each["creationflags"]) for each in windows] == [(argv, 512)]


@pytest.mark.parametrize("prompt", ["a & del b", "%PATH%", '"', "a\nb"])
def test_no_prompt_reaches_cmd_exe_as_code(windows, prompt):
    run = canary.run(suite(case(prompt=prompt), on=provider("command", cmd="bot.CMD {prompt}")))
    assert "cmd.exe would run part of an argument" in only(run)["error"] and not windows


@pytest.mark.parametrize("has_taskkill", [True, False])
def test_a_timeout_ends_the_tree_or_at_least_the_command(
    windows, project, monkeypatch, has_taskkill
):
    if has_taskkill:
        project.write("taskkill", "#!/bin/sh\nkill -9 $4")
        (project.folder / "taskkill").chmod(0o755)
    monkeypatch.setenv("PATH", str(project.folder))
    run = canary.run(suite(case(), on=script("import time; time.sleep(60)", timeout=0.2)))
    *taskkill, pid = windows[-1]["argv"]
    assert "timed out" in only(run)["error"]
    assert (taskkill, is_running(pid)) == (["taskkill", "/F", "/T", "/PID"], False)


def test_a_baseline_can_be_on_another_drive(project, cli, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:\\a", "D:\\"))
    file, baseline = project.folder / project.file_for(suite(case())), project.folder / "b.json"
    cli("record", file, "--baseline", baseline)
    cli("check", file, "--baseline", baseline)
    assert file.as_posix() in baseline.read_text()


def test_a_pipe_that_was_closed_leaves_the_verdict(project, monkeypatch):
    class Closed(io.TextIOWrapper):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    file = project.folder / project.file_for(suite(case(check("contains", "absent"))))
    with Closed(open(project.folder / "out", "wb")) as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        assert canary.main(["run", file]) == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_ends_a_wait_that_no_signal_breaks(workers):
    """`interrupt_main` only sets Python's flag, as Ctrl-C does there."""
    released = threading.Event()

    def reply(prompt):
        time.sleep(0.1)
        _thread.interrupt_main()
        released.wait(30)
        released.set()

    with pytest.raises(KeyboardInterrupt):
        canary.run(suite(case(), on=provider("python", function=reply)), max_workers=workers)
    assert not released.is_set()
    released.set()


@pytest.mark.parametrize("takes_escapes", [True, False])
def test_colour_is_only_for_a_console_that_takes_it(
    windows, project, cli, monkeypatch, takes_escapes
):
    kernel = mock.Mock(**{"SetConsoleMode.return_value": takes_escapes})
    monkeypatch.setattr(ctypes, "windll", mock.Mock(kernel32=kernel), raising=False)
    monkeypatch.setitem(sys.modules, "msvcrt", mock.Mock(get_osfhandle=int))
    monkeypatch.setenv("TERM", "")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "fileno", lambda: 1)
    assert (
        "\x1b[" in cli("run", project.folder / project.file_for(suite(case()))).out
    ) == takes_escapes
    assert kernel.SetConsoleMode.call_args.args[1] == 4


@pytest.mark.parametrize("encoding", ["cp1252", "cp437", "ascii"])
def test_a_console_and_a_locale_that_are_not_utf8(bare, encoding):
    env = {
        "PYTHONIOENCODING": encoding,
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
    }
    env |= {"PYTHONWARNDEFAULTENCODING": "1", "PYTHONWARNINGS": "error::EncodingWarning"}
    data = suite(case(check("regex", "返金"), prompt=JAPANESE), on=script("print(input())"))
    done = bare.cli("run", bare.file_for(data), "--md", "m", "--save", "s", status=1, env=env)
    assert (r"\u8fd4\u54c1" in done.stdout, done.stderr) == (True, "")
    assert JAPANESE in bare.read("m") and only(json.loads(bare.read("s")))["output"] == JAPANESE
    assert found(bare.run(data, env=env)) == ["regex: nothing in the reply matches /返金/"]
