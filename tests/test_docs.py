"""Run the commands in the documentation, on synthetic inputs with the names that it uses.

Each page's commands run in order in one directory. The optional module
`support.doc_setup.<page name>` adapts them; that package's docstring lists what it may define.
"""

import os
import re
import runpy
import shlex
import signal
import subprocess
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

import cv2
import numpy as np
import pytest
import typer
from support.processes import EDGE, run_edge, start_process, wait_until
from support.synthetic_leaves import draw_vine_leaf

from edge.cli import build_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
GENERATOR = runpy.run_path(str(ROOT / "docs/generate.py"))
EXTRA_ARGUMENTS = {
    "bench": "--seconds 0.1 --precision fp32 --no-daemon",
    "label": "--no-browser",
    "review": "--no-browser",
    "simulate": "--length-m 30",
    "status": "--listen-s 1",
    "train": "--steps 2 --set sides=[64] --set checks=1 --set teacher={side=70}",
}
# Faster than the default starters, which only the README's commands use.
FAST_BUNDLES = {"diagnose": "tomato-nano", "grade": "grape-nano"}
# Commands whose options are parsed, but which are not run.
PARSE_ONLY_PATTERNS = [
    r"--delay|--pwm|--agopengps|--format tensorrt|/etc/edge",  # need hardware or an installation
    r"\bDATA\b",  # need the public datasets, and up to hours
    r"^demo$",  # install/test_package.py runs it
]
# For each command that runs until Ctrl-C, text that it prints once it is ready.
READY_TEXTS = {"label": "Ctrl-C", "review": "Ctrl-C", "sprayer": "\n"}
BROKER_CLIENTS = {"sprayer", "status"}
REAL_CLOCK_COMMANDS = {"run", *BROKER_CLIENTS}


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def find_commands(page):
    """Return the arguments of each `edge` command in the `sh` code blocks of `page`."""
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", page.read_text())).replace("\\\n", "")
    commands = re.findall(r"(?m)(?:^ *|&& |bin/|^sudo )edge(?:-service)? ([^#&|>\n]*)", script)
    return [command.strip() for command in commands]


def load_page_setup(page):
    module_name = f"support.doc_setup.{page.stem.lower().replace('-', '_')}"
    return vars(import_module(module_name)) if find_spec(module_name) else {}


@pytest.fixture
def working_directory(tmp_path, row):
    for index in range(4):
        class_name = ("healthy", "spotted")[index % 2]
        image_bgr = draw_vine_leaf(12 * (index % 2), index, 200)
        for name in ("leaves", "photos", f"labelled/{class_name}"):
            (tmp_path / name).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(tmp_path / name / f"{index}.jpg"), image_bgr)
    frame_bgr = row.render_view(3.2)[0]
    (tmp_path / "frames").mkdir()
    cv2.imwrite(str(tmp_path / "frames/1.jpg"), frame_bgr)
    cv2.imwrite(str(tmp_path / "card.jpg"), np.full_like(frame_bgr, 120))
    (tmp_path / "trial.csv").write_text("file,treatment,plot\n0,a,1\n1,a,2\n2,b,1\n3,b,2\n")
    (tmp_path / "leaves/scores.csv").write_text("file,severity_pct\n0,0\n1,30\n2,0\n3,20\n")
    return tmp_path


def create_page_parameter(page):
    names = {command.split()[0] for command in find_commands(page)}
    marks = [pytest.mark.real_clock] if names & REAL_CLOCK_COMMANDS else []
    return pytest.param(page, id=get_page_id(page), marks=marks)


def run_until_ready(name, arguments, directory):
    """Start a command that does not exit, and press Ctrl-C once it is ready."""
    with start_process([*EDGE, name, *arguments], cwd=directory) as process:
        wait_until(lambda: process.has_output(READY_TEXTS[name]) or process.poll() is not None, 300)
        for url in re.findall(r"http://127\S+", "".join(process.lines)):
            with urlopen(url, timeout=60) as response:
                assert response.status == 200
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0, "".join(process.lines)


@pytest.mark.parametrize(
    "page", [create_page_parameter(page) for page in PAGES if find_commands(page)]
)
def test_documented_commands_succeed(page, working_directory, row, monkeypatch, request):
    monkeypatch.setenv("XDG_CACHE_HOME", str(working_directory / "cache"))
    monkeypatch.setenv(
        "HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    )
    setup = load_page_setup(page)
    parse_only = "|".join(filter(None, [*PARSE_ONLY_PATTERNS, setup.get("PARSE_ONLY")]))
    extra_arguments = EXTRA_ARGUMENTS | setup.get("EXTRA_ARGUMENTS", {})
    group = typer.main.get_command(build_app())
    for command in find_commands(page):
        name, *arguments = shlex.split(command)
        if "prepare_command" in setup:
            setup["prepare_command"](command, working_directory, row)
        if re.search(parse_only, command):
            group.commands[name].make_context(name, arguments)
            continue
        arguments += extra_arguments.get(name, "").split()
        if name in FAST_BUNDLES and "--bundle" not in arguments and page.name != "README.md":
            arguments += ["--bundle", FAST_BUNDLES[name]]
        if name in BROKER_CLIENTS:
            arguments += ["--url", request.getfixturevalue("mosquitto").url]
        if name in READY_TEXTS:
            run_until_ready(name, arguments, working_directory)
        else:
            result = run_edge(name, *arguments, cwd=working_directory)
            assert result.returncode == 0, f"edge {command}: {result.stderr}"


@pytest.mark.parametrize("file_name", GENERATOR["GENERATORS"])
def test_generated_reference_is_current(file_name):
    is_current = (ROOT / "docs" / file_name).read_text() == GENERATOR["render_page"](file_name)
    assert is_current, f"docs/{file_name} is out of date; run: python docs/generate.py"


def test_readme_links_to_every_page():
    linked_names = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert {page.name for page in ROOT.glob("docs/*.md")} - linked_names == set()


def test_python_examples_run_and_print_each_result(working_directory, monkeypatch, capsys):
    monkeypatch.chdir(working_directory)
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())
    exec("\n".join(examples), {})
    assert len(capsys.readouterr().out.splitlines()) == 4 + 2 + 1
    assert (working_directory / "leaf.png").exists()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs


@pytest.mark.parametrize(
    ("command_line", "expected"), [("edge ad", "adapt"), ("edge grade --ov", "--overlay")]
)
def test_bash_completion_expands_prefix(command_line, expected):
    environment = os.environ | {
        "_EDGE_COMPLETE": "complete_bash",
        "COMP_WORDS": command_line,
        "COMP_CWORD": str(command_line.count(" ")),
    }
    result = subprocess.run(EDGE, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == [expected]
