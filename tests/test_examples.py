"""The programs in examples/, and every `python` block of the manual."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python\n" in page.read_text()]


def run(program, directory):
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, cwd=directory)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_trainer_and_its_workers_learn(tmp_path):
    first, last, best = map(float, re.findall(r"[\d.]+", run(ROOT / "examples/policy_gradient.py", tmp_path)))
    assert first > 3 * best
    assert last < 1.2 * best


def test_a_dataloader_feeds_jax(tmp_path):
    assert float(run(ROOT / "examples/dataloader_to_jax.py", tmp_path).split()[-1]) < 1e-3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())
    (tmp_path / "page.py").write_text("\n".join(blocks))
    run("page.py", tmp_path)


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
