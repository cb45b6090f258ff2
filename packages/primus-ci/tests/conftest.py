import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from primus_ci import main


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _outside_any_run(monkeypatch, tmp_path):
    """An empty folder, and none of the variables of a CI run that these tests may be part of."""
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "GH_", "RUNNER_", "GIT_", "COVERAGE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GITHUB_API_URL", "unset:")  # no test can reach the real API by accident
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def ci(capsys, monkeypatch):
    def run(*args, stdin=b""):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        return Done(status, *capsys.readouterr())

    return run


@pytest.fixture
def write():
    def files(contents):
        for name, content in contents.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)

    return files


class Git:
    def __call__(self, *args):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.run(["git", *identity, *args], check=True, capture_output=True, text=True).stdout

    def commit(self):
        if not Path(".git").exists():
            self("init", "-b", "main")
        self("add", "-A")
        self("commit", "--allow-empty", "-m", "change")
        return self("rev-parse", "HEAD").strip()


@pytest.fixture
def git():
    return Git()


@pytest.fixture
def event(monkeypatch, tmp_path):
    def start(name, payload):
        (tmp_path / "event.json").write_text(json.dumps(payload))
        monkeypatch.setenv("GITHUB_EVENT_NAME", name)
        monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))

    return start


def _project(name, requires=(), more=""):
    return f'[project]\nname = "{name}"\nversion = "1"\ndependencies = {json.dumps(list(requires))}\n{more}'


@pytest.fixture
def workspace(write):
    """Packages that lean on each other in every way that selection has to follow."""
    plugin = '[project.entry-points."shop.payments"]\n{0} = "{0}:pay"\n'
    write(
        {
            "pyproject.toml": '[tool.uv.workspace]\nmembers = ["packages/*"]\n',
            "conftest.py": "",
            "examples/demo.py": "import lone\n",
            "tools/stamp.py": "import fonts\nprint(fonts.NAME)\n",
            "tests/test_all.py": "import cash, lone\ndef test(): assert cash.pay() and lone.X\n",
            # A module loaded by a computed name, a data file, and plugins loaded through entry points.
            "packages/base/pyproject.toml": _project("shop-base"),
            "packages/base/src/base/__init__.py": "from .rates import RATE\n",
            "packages/base/src/base/rates.py": "from pathlib import Path\n"
            "RATE = int(Path(__file__).with_name('rate.txt').read_text())\n",
            "packages/base/src/base/rate.txt": "3",
            "packages/base/src/base/lazy.py": "X = 1\n",
            "packages/base/src/base/load.py": "import importlib, importlib.metadata as m\n"
            "def lazy(): return importlib.import_module(__package__ + '.la' + 'zy').X\n"
            "def plugins(): return [e.load() for e in m.entry_points(group='shop.payments')]\n",
            "packages/base/tests/test_base.py": "from base import load\n"
            "def test(): assert len(load.plugins()) == 2\n",
            "packages/cash/pyproject.toml": _project("cash", ["Shop_Base>=1"], plugin.format("cash")),
            "packages/cash/src/cash/__init__.py": "def pay():\n"
            "    from base import load\n    return load.lazy()\n",
            "packages/cash/tests/test_cash.py": "import cash\ndef test(): assert cash.pay()\n",
            "packages/card/pyproject.toml": _project("card", ["shop-base"], plugin.format("card")),
            "packages/card/src/card/__init__.py": "from base import load\npay = load.plugins\n",
            "packages/card/tests/test_card.py": "import card\ndef test(): assert card.pay()\n",
            # An undeclared import, a command, a script run by path, and a name in a settings file.
            "packages/text/pyproject.toml": _project(
                "text", more='[project.scripts]\nsay-it = "words:main"\n'
            ),
            "packages/text/src/words/__init__.py": "def main(): print('hello')\n",
            "packages/text/tests/test_words.py": "import words\ndef test(): words.main()\n",
            "packages/type/pyproject.toml": _project("type"),
            "packages/type/src/fonts.py": "NAME = 'serif'\n",
            "packages/ink/pyproject.toml": _project("ink"),
            "packages/ink/src/inks/black.py": "X = 1\n",
            "packages/sign/pyproject.toml": _project("sign"),
            "packages/sign/src/sign/__init__.py": "",
            "packages/sign/tests/settings.yaml": "target: inks.black\n",
            "packages/sign/tests/conftest.py": "import pytest\n@pytest.fixture\ndef x(): return 1\n",
            "packages/sign/tests/test_sign.py": "import importlib, pathlib, subprocess, sys\n"
            "def test_command(x): subprocess.run(['say-it'], check=True)\n"
            "def test_script(): subprocess.run([sys.executable, 'tools/stamp.py'], check=True)\n"
            "def test_settings():\n"
            "    name = pathlib.Path(__file__).with_name('settings.yaml').read_text().split()[1]\n"
            "    importlib.import_module(name)\n",
            "packages/lone/pyproject.toml": _project("lone"),
            "packages/lone/src/lone/__init__.py": '"""Unlike cash, this needs nothing."""\nX = 1\n',
            "packages/lone/tests/test_lone.py": "import lone\ndef test(): assert lone.X\n",
            "packages/sly/pyproject.toml": _project("sly"),
            "packages/sly/src/sly/__init__.py": "from words import main\n",
            "packages/sly/tests/test_sly.py": "import sly\ndef test(): sly.main()\n",
        }
    )
