"""Run the manual's Python examples and the stories in examples/, as a reader would."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

import kernelrl as krl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_its_links_lead_somewhere(page):
    text = page.read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
    Path("page.py").write_text(code)
    runpy.run_path("page.py", run_name="__main__")
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", text, flags=re.M | re.S)
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    assert set(krl.__all__) <= listed


@pytest.mark.parametrize("story", sorted((ROOT / "examples").glob("*.py")), ids=lambda s: s.stem)
def test_a_story_ends_in_a_report_and_a_c_file(story):
    runpy.run_path(str(story), run_name="__main__")
    assert {path.suffix for path in Path().iterdir()} >= {".krl", ".html", ".c", ".h"}
