"""The exit status, signals and standard streams, when the user's code runs in our process."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import termios
import textwrap
import time
from pathlib import Path

import pytest
from support import (
    CANARY,
    case,
    check,
    compiled_script,
    eventually,
    is_running,
    need,
    only,
    provider,
    suite,
    tool,
)

APP = provider("python", function="app.py:reply")
FAILS = check("contains", "30 days")
NO_VERDICT = "the app or a plugin ended the process"
IMPORTS = "import atexit, ctypes, os, signal, subprocess, sys, threading, time\n"
ENDINGS = {
    "os._exit": "os._exit(0)",
    "libc": "ctypes.CDLL(None).exit(0)",
    "exec": "os.execv(sys.executable, [sys.executable, '-S', '-c', ''])",
    "thread": "threading.Thread(target=os._exit, args=[0]).start(); time.sleep(20)",
    "killed": "os.kill(os.getpid(), signal.SIGKILL)",
}


def app(project, on_import="", on_call="pass", on=APP):
    """The file of a suite whose only case fails, if the app lets it."""
    project.write("app.py", f"{IMPORTS}{on_import}\ndef reply(p):\n {on_call}\n return 'no'\n")
    return project.file_for(suite(case(FAILS), on=on))


@pytest.mark.parametrize("when", ["on_import", "on_call"])
@pytest.mark.parametrize("how", ENDINGS)
def test_an_app_that_ends_the_process_has_not_passed(bare, how, when):
    done = bare.cli("run", app(bare, **{when: ENDINGS[how]}), status=1)
    cause = "signal 9" if how == "killed" else "exit status 0"
    assert f"{NO_VERDICT} ({cause}), so there is no verdict" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize("command", ["record", "check", "audit"])
def test_every_command_that_calls_the_app_is_guarded(bare, command):
    bare.write("app.py", "def reply(prompt): return '30 days'")
    bare.record(suite(case(FAILS), on=APP))
    baseline = bare.read(".canary/baseline.json")
    assert NO_VERDICT in bare.cli(command, app(bare, on_call="os._exit(0)"), status=1).stderr
    assert bare.read(".canary/baseline.json") == baseline


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("os._exit(0)", {}),
        ("canary.register_check('mine')(leave)", {"assertions": [check("mine")]}),
        ("canary.register_provider('mine')(leave)", {"providers": [provider("mine")]}),
        (
            "",
            {
                "plugins": [],
                "judge": provider("python", function="mine.py:leave"),
                "assertions": [check("judge", "It is kind")],
            },
        ),
    ],
    ids=["import", "check", "provider", "judge"],
)
def test_nor_has_a_plugin_or_a_judge_that_ends_it(bare, source, keys):
    bare.write("mine.py", f"import canary, os\ndef leave(given): os._exit(0)\n{source}")
    data = suite(case(check("contains", "hello")), plugins=["mine.py"]) | keys
    assert NO_VERDICT in bare.cli("run", bare.file_for(data), status=1).stderr


@pytest.mark.parametrize("how", ["os._exit", "libc", "exec"])
def test_an_exit_handler_cannot_turn_a_block_into_a_pass(bare, how):
    run = bare.run(app(bare, f"atexit.register(lambda: {ENDINGS[how]})"))
    assert (run["verdict"], only(run)["output"]) == ("block", "no")


def test_nor_a_pass_into_a_block(bare):
    assert bare.run(app(bare, "atexit.register(os._exit, 7)", "return '30 days'"))["passed"]


def test_sys_exit_is_the_error_of_a_call_or_of_the_import(bare):
    assert "SystemExit" in only(bare.run(app(bare, on_call="sys.exit(0)")))["error"]
    assert "SystemExit" in bare.refuse(app(bare, "sys.exit(0)"))


def test_a_child_of_the_app_may_exit_as_it_likes(bare):
    forks = "os.waitpid(os.fork() or os._exit(3), 0); return '30 days'"
    assert bare.run(app(bare, on_call=forks))["passed"]


def test_a_daemon_that_the_app_leaves_behind_does_not_delay_the_verdict(bare):
    daemon = """
        if not (pid := os.fork()):
            os.close(1), os.close(2), time.sleep(60), os._exit(0)
        open("pid", "w").write(str(pid))
        os._exit(0)
    """
    with bare.start("run", app(bare, textwrap.dedent(daemon))) as process:
        try:
            assert process.wait(timeout=20) == 1
        finally:
            os.kill(int(bare.read("pid")), signal.SIGKILL)


def test_the_status_is_kept_when_the_caller_ignores_sigchld(bare):
    def ignore():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    assert bare.run(app(bare, on_call="return '30 days'"), preexec_fn=ignore)["passed"]


def test_the_samples_before_the_end_can_be_resumed(bare):
    app(bare, on_call="p == 'b' and not os.path.exists('fixed') and os._exit(0)")
    data = suite(*(case(check("equals", "no"), name=p, prompt=p) for p in "ab"), on=APP)
    bare.cli("run", bare.file_for(data), status=1)
    bare.write("fixed", "")
    run = bare.run(data, "--resume")
    assert (run["ok"], run["spend"]["calls"]) == (2, 1)


# --- Signals ---

WAITS = """
    import os, pathlib, time
    def reply(prompt):
        if prompt == "slow":
            pathlib.Path("app.pid").write_text(str(os.getpid()))
            while not os.path.exists("go"):
                time.sleep(0.02)
        return "fine"
"""


def waiting_suite(project, with_command=True):
    """The arguments of a run in which a function and a command each wait on their second case."""
    project.write("app.py", WAITS)
    source = "import app, sys; print(app.reply(sys.argv[1]))"
    project.write("other/app.py", WAITS)
    command = provider("command", cmd=["{python}", "-S", "-c", source, "{prompt}"], cwd="other")
    cases = (case(check("equals", "fine"), name=name, prompt=name) for name in ("quick", "slow"))
    data = suite(*cases, providers=[APP, command] if with_command else [APP])
    return "run", project.file_for(data), "-v", "--max-workers", "2", "--junit", "j.xml"


def pids_once_waiting(project, files=("app.pid", "other/app.pid")):
    paths = [project.folder / name for name in files]
    eventually(lambda: all(path.exists() and path.read_text() for path in paths))
    return [int(path.read_text()) for path in paths]


@pytest.fixture(autouse=True)
def release_the_apps(tmp_path):
    yield
    for folder in filter(Path.exists, (tmp_path, tmp_path / "other")):
        (folder / "go").touch()


@pytest.mark.parametrize("whole_group", [False, True], ids=["process", "group"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_prints_what_finished_and_ends_every_process(bare, name, whole_group):
    def heed():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with bare.start(*waiting_suite(bare), start_new_session=True, preexec_fn=heed) as process:
        pids = pids_once_waiting(bare)
        (os.killpg if whole_group else os.kill)(process.pid, getattr(signal, name))
        stdout, stderr = process.communicate(timeout=20)
    assert (process.returncode, stdout.count("[PASS]")) == (130, 2), stderr
    assert stderr.endswith("interrupted\n") and "Traceback" not in stderr
    assert "--resume" in stdout + stderr
    eventually(lambda: not any(map(is_running, pids)), 5)
    assert not (bare.folder / "j.xml").exists()


def test_under_nohup_a_hangup_changes_nothing(bare):
    command = [tool("nohup"), *bare.python, compiled_script(bare.python[0]), *waiting_suite(bare)]
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=bare.folder, start_new_session=True, **quiet) as process:
        pids_once_waiting(bare)
        os.killpg(process.pid, signal.SIGHUP)
        bare.write("go", ""), bare.write("other/go", "")
        assert process.wait(timeout=20) == 0
    assert 'failures="0"' in bare.read("j.xml")


def test_killing_the_process_that_was_started_ends_the_app_too(bare):
    arguments = waiting_suite(bare, with_command=False)
    with bare.start(*arguments) as process:
        (pid,) = pids_once_waiting(bare, ["app.pid"])
        process.kill()
        process.communicate(timeout=20)
    eventually(lambda: not is_running(pid), 5)
    assert not (bare.folder / "j.xml").exists()


@pytest.mark.parametrize("ending", ["sys.exit(0)", "os._exit(0)"])
def test_an_app_s_own_signal_handler_cannot_pass_a_cancelled_run(bare, ending):
    handler = f"signal.signal(signal.SIGTERM, lambda *_: {ending})"
    waits = "open('app.pid', 'w').write(str(os.getpid())); time.sleep(30)"
    with bare.start("run", app(bare, handler, waits)) as process:
        pids_once_waiting(bare, ["app.pid"])
        process.terminate()
        _, stderr = process.communicate(timeout=20)
    assert process.returncode in (1, 130) and "Traceback" not in stderr
    assert NO_VERDICT in stderr or "interrupted" in stderr


def test_a_signal_stops_an_import_that_hangs(bare):
    waits = "open('app.pid', 'w').write(str(os.getpid())); time.sleep(30)"
    with bare.start("run", app(bare, waits)) as process:
        pids_once_waiting(bare, ["app.pid"])
        process.terminate()
        assert process.communicate(timeout=20) == ("", "interrupted\n")
    assert process.returncode == 130


@pytest.fixture
def terminal(bare):
    """A run on a pseudo-terminal of its own, and the keyboard and screen of that terminal."""

    def take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    ours, theirs = os.openpty()
    options = dict.fromkeys(["stdin", "stdout", "stderr"], theirs) | {"env": {"TERM": "xterm"}}
    arguments = waiting_suite(bare)
    process = bare.start(*arguments, start_new_session=True, preexec_fn=take_terminal, **options)
    os.close(theirs)
    with process, open(ours, "r+b", buffering=0) as console:
        yield process, console
        process.kill()


def test_ctrl_c_in_a_terminal_interrupts_once(bare, terminal):
    process, console = terminal
    pids = pids_once_waiting(bare)
    console.write(b"\x03")
    screen = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error
        while printed := console.read(4096):
            screen += printed
    assert (process.wait(timeout=20), screen.count(b"[PASS]")) == (130, 2)
    assert screen.endswith(b"interrupted\r\n") and b"Traceback" not in screen
    eventually(lambda: not any(map(is_running, pids)), 5)


def test_closing_the_terminal_ends_every_process_and_keeps_the_journal(bare, terminal):
    process, console = terminal
    pids = pids_once_waiting(bare)
    console.close()
    assert process.wait(timeout=20) == 130
    eventually(lambda: not any(map(is_running, pids)), 5)
    (journal,) = bare.folder.glob(".canary/journal/*.jsonl")
    assert [line["case"] for line in bare.lines(journal)] == ["quick", "quick"]


# --- Streams that cannot be written ---


@pytest.fixture(params=["full", "closed", "unread", "read-only"])
def broken_stdout(request):
    """Options for starting a process."""
    if request.param == "closed":
        yield {"preexec_fn": lambda: os.close(1)}
        return
    if request.param == "unread":
        reader, descriptor = os.pipe()
        os.close(reader)
    elif request.param == "full":
        need("/dev/full", os.path.exists("/dev/full"))
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        descriptor = os.open(os.devnull, os.O_RDONLY)
    yield {"stdout": descriptor}
    os.close(descriptor)


@pytest.mark.parametrize(("answer", "status"), [("30 days", 0), ("no", 1)])
def test_a_broken_stdout_loses_no_report_and_no_verdict(bare, broken_stdout, answer, status):
    file = app(bare, "print('loading')", f"print('thinking'); return {answer!r}")
    flags = ["--save", "run.json", "--junit", "j.xml"]
    done = bare.cli("run", file, *flags, **broken_stdout)
    assert done.returncode == status and "Exception ignored" not in done.stderr
    assert only(json.loads(bare.read("run.json")))["output"] == answer
    assert "<testsuite" in bare.read("j.xml")


@pytest.mark.parametrize("words", [["--help"], ["--version"], ["init"], ["schema"]], ids=" ".join)
def test_nor_does_it_crash_any_other_command(bare, broken_stdout, words):
    done = bare.cli(*words, **broken_stdout)
    assert done.returncode == 0 and "Exception ignored" not in done.stderr


def test_a_full_stdout_is_reported_once(bare):
    need("/dev/full", os.path.exists("/dev/full"))
    with open("/dev/full", "w") as full:
        done = bare.cli("run", app(bare), "--json", stdout=full)
    assert done.stderr == "warning: stdout cannot be written: No space left on device\n"


def test_a_full_stderr_loses_no_report_either(bare):
    need("/dev/full", os.path.exists("/dev/full"))
    file = bare.file_for(suite(case(check("contains", "hello"))))
    with open("/dev/full", "w") as full:
        process = bare.start("run", file, "--save", "run.json", stdout=full, stderr=full)
    assert process.wait(timeout=20) == 0
    assert json.loads(bare.read("run.json"))["passed"]


@pytest.mark.parametrize("closing", ["sys.stdout.close()", "sys.__stdout__.close()", "os.close(1)"])
def test_an_app_that_closes_stdout_loses_no_report(bare, closing):
    file = app(bare, on_call=f"{closing}; return '30 days'")
    bare.cli("run", file, "--save", "run.json", status=0)
    assert json.loads(bare.read("run.json"))["passed"]


@pytest.mark.parametrize("start", [["-m", "canary"], ["canary.pyc"]])
def test_init_advises_the_form_in_which_it_was_started(bare, start):
    bare.write("canary.pyc", Path(compiled_script(bare.python[0])).read_bytes())
    done = subprocess.run([*bare.python, *start, "init"], cwd=bare.folder, capture_output=True)
    python, *rest = done.stdout.decode().partition("Next: ")[2].split()
    assert (Path(python).name, rest) == (Path(bare.python[0]).name, ["-S", *start, "run"])


def test_init_from_the_script_points_to_the_faster_form(bare):
    bare.write("canary.py", CANARY.read_bytes())
    done = subprocess.run([*bare.python, "canary.py", "init"], cwd=bare.folder, capture_output=True)
    first, second = done.stdout.decode().splitlines()
    assert first.endswith(" -S canary.py run")
    assert second.startswith("For repeated runs, `") and " -m canary` starts faster" in second


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_and_its_copy_interrupt_once(bare, name):
    """A signal to the group reaches the app's process twice: the supervisor passes it on too."""
    app(bare, on_call="p == 'b' and (open('app.pid', 'w').write(str(os.getpid())), time.sleep(30))")
    data = suite(*(case(check("equals", "no"), name=p, prompt=p) for p in "ab"), on=APP)
    with bare.start("run", bare.file_for(data), "-v") as process:
        (pid,) = pids_once_waiting(bare, ["app.pid"])
        for _ in range(20):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, getattr(signal, name))
            time.sleep(0.001)
        stdout, stderr = process.communicate(timeout=20)
    assert (process.returncode, stdout.count("[PASS]")) == (130, 1), stderr
    assert "--resume" in stderr and "Traceback" not in stderr
