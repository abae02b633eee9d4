"""Installs modekit in new environments, as users do, and runs its main job in each.

    ./dev installs [WAY...]

wheel    the built wheel, with the newest dependencies
git      the git URL of this checkout's last commit, likewise
lowest   the lowest versions that pyproject.toml allows
infer    the lowest versions that requirements-infer.txt allows, without torch

The first three download gigabytes, so CI runs none of them.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path

from modekit.core.data.shapes import draw_shapes

ROOT = Path(__file__).resolve().parents[1]
WAYS = ("wheel", "git", "lowest", "infer")
FIXTURES = ROOT / "tests/fixtures/format-1"
IMAGE = FIXTURES / "methods/images/chalk/disc/0.png"


def run(*command: object, folder: Path) -> str:
    words = list(map(str, command))
    return subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(way: str, folder: Path) -> Path:
    """The environment's folder of programs."""

    def uv(*words: object) -> None:
        run(sys.executable, "-m", "uv", "--quiet", *words, folder=folder)

    uv("venv", "--python", sys.executable, "env")
    add, lowest = ("pip", "install", "--python", "env"), ("--resolution", "lowest-direct")
    if way == "git":
        commit = run("git", "rev-parse", "HEAD", folder=ROOT).strip()
        uv(*add, f"modekit @ git+{ROOT.as_uri()}@{commit}")
    else:
        uv("build", "--out-dir", "dist", ROOT)
        if way != "wheel":
            listed = "pyproject.toml" if way == "lowest" else "requirements-infer.txt"
            uv(*add, *lowest, "--requirements", ROOT / listed)
        uv(*add, *folder.glob("dist/*.whl"), *(["--no-deps"] if way != "wheel" else []))
    return folder / "env" / ("Scripts" if sys.platform == "win32" else "bin")


def serves(modekit: Path, model: Path) -> bool:
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'
    body = head + IMAGE.read_bytes() + b"\r\n--b--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    with subprocess.Popen([modekit, "serve", model, "--port=0"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            port = int(server.stdout.readline().rsplit(b":", 1)[-1])
            client = HTTPConnection("127.0.0.1", port, timeout=120)
            client.request("POST", "/predict", body, headers)
            return json.load(client.getresponse()).get("images") == 1
        finally:
            server.terminate()


def check(way: str, folder: Path) -> str:
    programs = install(way, folder)
    modekit, model = programs / "modekit", FIXTURES / "model.onnx"
    if way == "infer":
        draw_shapes(folder / "site", each=4)
        run(modekit, "predict", model, "site", folder=folder)
        run(modekit, "diagnose", model, "--target", "site", folder=folder)
    else:
        run(modekit, "demo", "--steps", 10, folder=folder)
        model = next(folder.glob("modekit-demo/**/*.onnx"))
    if not serves(modekit, model):
        raise ValueError("the server gave no prediction")
    names = (path.stem for path in folder.glob("env/**/site-packages/*.dist-info"))
    shown = sorted(name for name in names if name.startswith(("torch-", "onnx", "typer-")))
    return ", ".join(shown)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("ways", nargs="*", metavar="WAY")
    ways, failed = parser.parse_args().ways or WAYS, False
    if not set(ways) <= set(WAYS):
        parser.error(f"the ways are: {', '.join(WAYS)}")
    for way in ways:
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"{way}: works, with {check(way, Path(folder))}", flush=True)
            except (subprocess.CalledProcessError, OSError, ValueError) as error:
                print(f"{way}: FAILED: {error}", flush=True)
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
