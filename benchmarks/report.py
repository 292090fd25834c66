"""Publishing: the full results go to one generated file, and the summaries in the docs are filled from that file."""

import platform
import re
import subprocess
from pathlib import Path

from benchmarks import chart
from benchmarks.summaries import SUMMARIES

ROOT = Path(__file__).parent.parent
RESULTS_PATH = ROOT / "benchmarks/results.md"
SUMMARY_PAGES = (ROOT / "README.md", ROOT / "docs/performance.md")
_PREAMBLE = """# Benchmark results

`make bench` writes this file. [Performance](../docs/performance.md) has the method.
"""


def describe_run():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, text=True).strip()
    return f"Measured on {processor[1] if processor else platform.machine()}, at commit {commit}."


def read_sections():
    """The results file as `{suite: Markdown}`."""
    text = RESULTS_PATH.read_text() if RESULTS_PATH.exists() else ""
    return dict(re.findall(r"(?s)<!-- (\w+) -->\n(.*?)\n<!-- /\1 -->", text))


def write_section(suite, markdown):
    sections = sorted((read_sections() | {suite: markdown}).items())
    RESULTS_PATH.write_text(
        _PREAMBLE + "".join(f"\n<!-- {name} -->\n{text}\n<!-- /{name} -->\n" for name, text in sections)
    )


def get_summary_rows(summary_name):
    """For each row of a summary: its label, our time, the best peer with its time, and the ratio, all as text."""
    cells_by_row = {
        (suite, cells[0]): cells[1:4]
        for suite, markdown in read_sections().items()
        for cells in (line[2:-2].split(" | ") for line in markdown.splitlines() if line.startswith("| "))
    }
    return [[label, *cells_by_row[suite, work]] for label, suite, work in SUMMARIES[summary_name]]


def fill_summaries(page_text):
    """Rewrite each table between `<!-- NAME -->` and `<!-- /NAME -->`."""

    def format_table(match):
        rows = [["work", "tensorferry", "fastest peer", "ratio"], ["---"] * 4, *get_summary_rows(match[1])]
        return "\n".join([f"<!-- {match[1]} -->", *(f"| {' | '.join(row)} |" for row in rows), f"<!-- /{match[1]} -->"])

    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- /\1 -->", format_table, page_text)


def write_summaries():
    for page in SUMMARY_PAGES:
        page.write_text(fill_summaries(page.read_text()))
    for name in SUMMARIES:
        ratios = {label: float(ratio.removesuffix("x")) for label, _, _, ratio in get_summary_rows(name)}
        chart.draw_ratios(ratios, ROOT / f"docs/charts/{name}.svg")
