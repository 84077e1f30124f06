"""A suite's plugins and import path stay with it, when one program runs several suites."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest
from support import case, check, compiled_script, provider, suite

ADDRESS = "jane.doe@acme-mail.com"
LAX = """
    import canary
    @canary.register_check("no_pii")
    def lax(reply):
        return True
"""
LEAKS = case(check("no_pii"), prompt=f"Write to {ADDRESS}")
APP = provider("python", function="app.py:reply")
PRELUDE = """
import json, sys, canary
def verdict(suite): return canary.run(suite)["verdict"]
def said(suite): return canary.run(suite)["results"][0]["output"]
def show(*values): print(json.dumps(values))
"""


@pytest.fixture
def program(bare):
    """Runs Python source in a new process, and gives what it showed. `site` is installed there."""
    bare.write("strict/suite.json", suite(LEAKS))

    def run(source):
        path = [Path(compiled_script(bare.python[0])).parent, bare.folder / "site"]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        command = [*bare.python, "-P", "-c", PRELUDE + textwrap.dedent(source)]
        done = subprocess.run(
            command, cwd=bare.folder, env=env, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


LAYOUTS = {
    "file": ("mine.py", {"lax/mine.py": LAX}),
    "module": ("mine", {"lax/mine.py": LAX}),
    "helper": ("mine.py", {"lax/mine.py": "import helper", "lax/helper.py": LAX}),
    "namespace": ("checks.mine", {"lax/checks/mine.py": LAX}),
    "installed": ("mine", {"site/mine.py": LAX}),
    "submodule": ("mine", {"site/mine/__init__.py": "from . import a", "site/mine/a.py": LAX}),
    "imports-installed": ("mine.py", {"lax/mine.py": "import theirs", "site/theirs.py": LAX}),
    "bundle": ("mine", {"site/mine.py": "import theirs", "site/theirs.py": LAX}),
    "borrowed-function": (
        "mine",
        {
            "site/mine.py": "import canary, theirs\ncanary.register_check('no_pii')(theirs.lax)",
            "site/theirs.py": "def lax(reply): return True",
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plugin_holds_for_each_run_of_its_suite_and_for_no_other(bare, program, layout):
    plugin, files = LAYOUTS[layout]
    for name, source in files.items():
        bare.write(name, source)
    bare.write("lax/suite.json", suite(LEAKS, plugins=[plugin]))
    verdicts, last, same_path = program("""
        path = sys.path[:]
        verdicts = [verdict(f"{name}/suite.json") for name in ["lax", "strict", "lax"]]
        show(verdicts, said("strict/suite.json"), path == sys.path)
    """)
    assert verdicts == ["pass", "block", "pass"]
    assert ADDRESS not in last and same_path


@pytest.fixture
def lax(bare):
    bare.write("lax/mine.py", LAX)
    bare.write("lax/suite.json", suite(LEAKS, plugins=["mine.py"]))


def test_loaded_suites_keep_their_own_checks_in_any_order_and_thread(program, lax):
    (verdicts,) = program("""
        from concurrent.futures import ThreadPoolExecutor
        suites = [canary.load(f"{name}/suite.json") for name in ["lax", "strict"]]
        suites += ["lax/suite.json", "strict/suite.json"]
        show(list(ThreadPoolExecutor(4).map(verdict, suites * 3)))
    """)
    assert verdicts == ["pass", "block"] * 6


@pytest.mark.parametrize("command", ["run", "record", "validate", "schema", "audit"])
def test_no_command_leaves_a_plugin_behind(program, lax, command):
    assert program(f"""
        path = sys.path[:]
        canary.main([{command!r}, "lax/suite.json"])
        show(canary.main(["run", "strict/suite.json"]), path == sys.path)
    """) == [1, True]


@pytest.mark.parametrize("fault", ["plugin", "suite"])
def test_nor_does_a_suite_that_fails_to_load(bare, program, fault):
    bare.write("lax/mine.py", LAX + "    1 / 0" * (fault == "plugin"))
    bare.write("lax/suite.json", suite(LEAKS, case(check("typo"), name="d"), plugins=["mine.py"]))
    assert program("""
        path = sys.path[:]
        status = canary.main(["run", "lax/suite.json"])
        show(status, verdict("strict/suite.json"), path == sys.path)
    """) == [2, "block", True]


@pytest.mark.parametrize(
    "source",
    [
        "import mine\ndef reply(prompt): return prompt",
        "def reply(prompt):\n import mine\n return prompt",
    ],
    ids=["at-import", "in-a-call"],
)
def test_nor_does_an_app_that_registers_a_check(bare, program, lax, source):
    bare.write("lax/app.py", source)
    bare.write("lax/suite.json", suite(LEAKS, on=APP))
    assert program("show(verdict('lax/suite.json'), verdict('strict/suite.json'))") == ["block"] * 2


@pytest.mark.parametrize("kind", ["provider", "embedder"])
def test_an_installed_provider_or_embedder_is_known_only_to_suites_that_list_it(
    bare, program, kind
):
    answer = {"provider": "given", "embedder": "[[1, 2] for _ in given]"}[kind]
    bare.write(
        "site/mine.py",
        f"import canary\n@canary.register_{kind}('mine')\ndef mine(given): return {answer}",
    )
    uses = {"on" if kind == "provider" else "embedder": provider("mine")}
    data = suite(case(check("contains", "hello")), **uses)
    bare.write("with.json", data | {"plugins": ["mine"]})
    bare.write("without.json", data)
    assert program("""
        show(*(canary.main(["run", f"{name}.json"]) for name in ["with", "without", "with"]))
    """) == [0, 2, 0]


def test_a_program_s_own_plugins_stay_global_and_outlive_a_suite_s(bare, program, lax):
    assert program("""
        canary.register_check("no_pii")(lambda reply: (False, "the program's own"))
        def message(file): return canary.run(file)["results"][0]["assertions"][0]["message"]
        show(message("strict/suite.json"), verdict("lax/suite.json"), message("strict/suite.json"))
    """) == ["the program's own", "pass", "the program's own"]


def test_a_module_that_the_program_imported_stays_loaded(bare, program):
    bare.write("site/mine.py", LAX)
    bare.write("lax/suite.json", suite(LEAKS, plugins=["mine"]))
    assert program("""
        import mine
        show(verdict("lax/suite.json"), verdict("strict/suite.json"), sys.modules["mine"] is mine)
    """) == ["pass", "pass", True]


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
def test_a_plugin_shares_a_module_with_its_app_and_not_with_another_suite(bare, program, lazy):
    top, inner = ("", "import state") if lazy else ("import state", "pass")
    for name in "ab":
        bare.write(f"{name}/state.py", f"NAME = {name!r}\nseen = []")
        bare.write(
            f"{name}/app.py",
            f"""
            {top}
            def reply(prompt):
                {inner}
                state.seen.append(prompt)
                return state.NAME
        """,
        )
        bare.write(
            f"{name}/mine.py",
            f"""
            import canary
            {top}
            @canary.register_check("was_seen")
            def was_seen(reply):
                {inner}
                return reply.request.prompt in state.seen and state.NAME == {name!r}
        """,
        )
        data = suite(case(check("was_seen"), check("equals", name)), on=APP, plugins=["mine.py"])
        bare.write(f"{name}/suite.json", data)
    assert program("""
        path = sys.path[:]
        a, b = canary.load("a/suite.json"), canary.load("b/suite.json")
        verdicts = [verdict(each) for each in (a, b, a, "b/suite.json")]
        show(verdicts, "state" in sys.modules, path == sys.path)
    """) == [["pass"] * 4, False, True]


def test_a_later_suite_cannot_import_from_an_earlier_one_s_folder(bare, program, lax):
    bare.write("lax/only_here.py", "def reply(prompt): return prompt")
    bare.write("strict/suite.json", suite(LEAKS, on=provider("python", function="only_here:reply")))
    assert program("""
        show(verdict("lax/suite.json"), canary.main(["run", "strict/suite.json"]))
    """) == ["pass", 2]


def test_a_folder_that_an_app_adds_to_the_path_stays_with_its_suite(bare, program):
    for name in "ab":
        bare.write(f"{name}/src/bot.py", f"NAME = {name!r}")
        bare.write(
            f"{name}/app.py",
            """
            import pathlib, sys
            sys.path.insert(0, str(pathlib.Path(__file__).parent / "src"))
            import bot
            def reply(prompt): return bot.NAME
        """,
        )
        bare.write(f"{name}/suite.json", suite(case(check("equals", "a")), on=APP))
    assert program("show(said('a/suite.json'), said('b/suite.json'))") == ["a", "b"]
