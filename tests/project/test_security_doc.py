"""docs/security.md names every function of canary.py that reaches outside, and no stale name."""

import ast
import re

import pytest
from manual import text_of
from support import ROOT

PAGE = text_of("docs/security.md")
SOURCE = (ROOT / "canary.py").read_bytes()
# A function that imports one of these modules, or calls into it, must be on the page.
MODULES = (
    r"(subprocess|multiprocessing|pty|webbrowser|importlib|runpy|pickle|marshal|shelve|ctypes"
    r"|socket|socketserver|ssl|urllib\.request|http\.(client|server)|httpx|smtplib|ftplib"
    r"|tempfile|shutil)\b"
)
CALLS = (
    r"exec|eval|compile|__import__|Popen|ast\.literal_eval|sqlite3\.connect"
    r"|os\.(system|popen|fork|exec\w+|spawn\w+|posix_spawnp?|kill|killpg|open|remove|makedirs"
    r"|replace|link|symlink|truncate|putenv)"
    r"|.+\.(write_text|write_bytes|touch|unlink|mkdir|rmdir|rename|chmod|symlink_to)"
    # canary.py's own ways to do the same.
    r"|write_file|append_json_line|open_response|http_exchange|serve_app"
)


def definitions():
    """Each top-level statement and class member, with its name."""
    for node in ast.parse(SOURCE).body:
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                yield f"{node.name}.{getattr(member, 'name', '')}".rstrip("."), member
        elif isinstance(node, ast.Assign):
            yield ast.unparse(node.targets[0]), node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name, node


DEFINITIONS = list(definitions())


def reaches_outside(node):
    if isinstance(node, ast.Import):
        return any(re.match(MODULES, each.name) for each in node.names)
    if isinstance(node, ast.ImportFrom):
        return re.match(MODULES, node.module)
    if isinstance(node, ast.Attribute):
        return node.attr in ("environ", "getenv") and ast.unparse(node.value) == "os"
    if not isinstance(node, ast.Call):
        return False
    called = ast.unparse(node.func)
    if re.fullmatch(r"(.+\.)?(open|fdopen)", called):
        arguments = map(ast.unparse, [*node.args, *(each.value for each in node.keywords)])
        if any(re.fullmatch(r"'[rbt]*[wax+][bt+]*'", each) for each in arguments):
            return True
    if called.endswith(".replace") and len(node.args) == 1 and called != "self.replace":
        return True  # a path's: a string's takes two arguments
    return re.fullmatch(CALLS, called) or re.match(rf"{MODULES}\.", called)


def test_every_place_that_reaches_outside_is_named():
    found = {name for name, node in DEFINITIONS if any(map(reaches_outside, ast.walk(node)))}
    assert {"write_file", "RegexWorker.start", "Store.connect", "serve_app"} <= found
    assert found - set(re.findall(r"`([\w.]+)`", PAGE)) == set()


def test_every_name_in_the_tables_exists():
    first_cells = " ".join(re.findall(r"^\|([^|]+)", PAGE, re.MULTILINE))
    names = set(re.findall(r"`(.+?)`", first_cells))
    defined = {each for name, _ in DEFINITIONS for each in (name, name.partition(".")[0])}
    assert names
    assert names - defined == set()


def test_every_other_code_name_occurs_in_the_source():
    names = re.findall(r"`(\w+_\w+|--[a-z-]+)(?:\(\))?`", PAGE)
    pythons_own = {"HTTPS_PROXY", "SSL_CERT_FILE", "__pycache__"}
    assert {name for name in names if name.encode() not in SOURCE} <= pythons_own


def test_the_size_is_within_a_tenth():
    lines, megabytes = re.search(r"about ([\d,]+) lines, ([\d.]+) MB", PAGE).groups()
    assert int(lines.replace(",", "")) == pytest.approx(SOURCE.count(b"\n"), rel=0.1)
    assert float(megabytes) * 1e6 == pytest.approx(len(SOURCE), rel=0.1)
    assert len(SOURCE) <= int(re.search(r"--maxkb=(\d+)", PAGE)[1]) * 1024
