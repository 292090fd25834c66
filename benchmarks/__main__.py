"""`python -m benchmarks [SUITE ...]` runs suites, each in a process of its own, and prints their tables.

`--publish` also writes the tables to benchmarks/results.md, and from there the summaries and charts in the docs.
"""

import argparse
import ast
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import report
from benchmarks.harness import TABLE_HEADER, format_table_row

SUITE_DIRECTORY = Path(__file__).parent / "suites"
SUITES = sorted(path.stem for path in SUITE_DIRECTORY.glob("[a-z]*.py"))


def run_suite(suite):
    lines = []
    for row in importlib.import_module(f"benchmarks.suites.{suite}").run():
        lines.append(format_table_row(row))
        print(lines[-1], flush=True)
    return lines


def format_heading(suite):
    title, _, method = ast.get_docstring(ast.parse((SUITE_DIRECTORY / f"{suite}.py").read_text())).partition("\n")
    return "\n\n".join(filter(None, [f"## {title.removesuffix('.')}", method.strip(), TABLE_HEADER]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of: {', '.join(SUITES)}")
    parser.add_argument("--publish", action="store_true")
    options = parser.parse_args()
    for suite in options.suites or SUITES:
        print(f"\n{format_heading(suite)}", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            lines = process.submit(importlib.import_module("benchmarks.__main__").run_suite, suite).result()
        if options.publish:
            report.write_section(suite, "\n".join([format_heading(suite), *lines, "", report.describe_run()]))
    if options.publish:
        report.write_summaries()


if __name__ == "__main__":
    main()
