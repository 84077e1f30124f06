"""Serves the page on this machine, or writes it to a folder for any static host."""

import argparse
import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
PYODIDE = HERE / "node_modules" / "pyodide"
PAGE_FILES = ["index.html", "style.css", "page.js", "results.js", "python.js", "worker.js"]
PYODIDE_MODULES = ["pyodide.mjs", "pyodide.asm.mjs"]
PYODIDE_DATA = ["pyodide.asm.wasm", "python_stdlib.zip", "pyodide-lock.json"]
SOURCES = [REPOSITORY / "canary.py", HERE / "demo.py"]
# A worker does not inherit the page's policy, and has only that of its own response.
CONTENT_POLICY = "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src data:"


def install_pyodide() -> None:
    if PYODIDE.exists():
        return
    if not (npm := shutil.which("npm")):
        sys.exit("Pyodide comes from npm, which is not on PATH. Install Node.js first")
    print("installing Pyodide (14 MB) with npm", file=sys.stderr)
    command = [npm, "install", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
    if subprocess.run(command, cwd=HERE, stdout=sys.stderr).returncode:
        sys.exit("npm could not install Pyodide")


def build(site: Path) -> None:
    (site / "pyodide").mkdir(parents=True, exist_ok=True)
    for path in [*SOURCES, *(HERE / name for name in PAGE_FILES)]:
        shutil.copy(path, site)
    for name in PYODIDE_MODULES + PYODIDE_DATA:
        shutil.copy(PYODIDE / name, site / "pyodide")
    fetched = [*SOURCES, *(PYODIDE / name for name in PYODIDE_DATA)]
    packs = sorted(REPOSITORY.glob("packs/*.json"))
    manifest = {
        "downloadBytes": sum(path.stat().st_size for path in fetched),
        "packs": {path.stem: path.read_text(encoding="utf-8") for path in packs},
    }
    (site / "manifest.json").write_text(json.dumps(manifest))


class Handler(SimpleHTTPRequestHandler):
    def guess_type(self, path: object) -> str:
        """Windows's registry may call a script plain text, which no browser runs as a module."""
        is_script = str(path).endswith((".js", ".mjs"))
        return "text/javascript" if is_script else super().guess_type(str(path))

    def end_headers(self) -> None:
        self.send_header("Content-Security-Policy", CONTENT_POLICY)
        self.send_header("Cache-Control", "no-cache")
        super().end_headers()

    def log_message(self, format: str, *arguments: object) -> None:
        """Only files are asked for, which is not worth a line each."""


def serve(site: Path, port: int) -> None:
    handler = functools.partial(Handler, directory=site)
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), handler)
    except (OSError, OverflowError) as error:
        sys.exit(f"cannot listen on port {port}: {error}. Choose another with --port")
    with server, contextlib.suppress(KeyboardInterrupt):
        print(f"listening on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="write the site, and stop")
    arguments = parser.parse_args()
    install_pyodide()
    if arguments.out:
        build(arguments.out)
        return
    with tempfile.TemporaryDirectory() as site:
        build(Path(site))
        serve(Path(site), arguments.port)


if __name__ == "__main__":
    main()
