"""Fuzz with atheris: `python -m fuzz [--seconds 600] [--jobs 2] [name ...]`.

Only `tensorferry.Error` may escape from a target. Corpora, logs and crashing inputs are kept in build/fuzz/NAME;
`python -m fuzz NAME --replay FILE` runs one input again.
"""

import argparse
import contextlib
import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Each name's module, and its targets if not all. With several, an input's first byte picks one.
FUZZERS = {
    "codec": ("codec", None),
    "responses": ("responses", None),
    "literals": ("literals", None),
    "files": ("files", None),
    "patches": ("patches", None),
    "examples": ("examples", None),
    **{name: ("frames", [name]) for name in ("server_frames", "client_frames")},
    **{name: ("store", [name]) for name in ("store_server", "store_client", "store_gateway")},
}
# The codec may rightly expand a few bytes into a large tensor, up to its own limit.
_LIBFUZZER_LIMITS = ["-rss_limit_mb=6144", "-timeout=20", "-max_len=8192"]


def load_fuzzer(name):
    """A fuzzer's function of bytes, and its seeds."""
    from tensorferry import Error

    source, target_names = FUZZERS[name]
    module = importlib.import_module(f"fuzz.{source}")
    names = target_names or list(module.TARGETS)

    def target(data):
        if data:
            # A server or a connection turns even those into replies, so none may escape.
            with contextlib.suppress(*([] if source in ("frames", "store") else [Error])):
                module.TARGETS[names[data[0] % len(names)]](data[1:])

    return target, [
        bytes([index]) + seed for index, target_name in enumerate(names) for seed in module.SEEDS[target_name]
    ]


def _fuzz_in_process(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["tensorferry", "hpack"]):
        target, seeds = load_fuzzer(name)
    corpus = _make_output_directory(name) / "corpus"
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={_make_output_directory(name)}/", *_LIBFUZZER_LIMITS]
    atheris.Setup([name, str(corpus), *options], target)
    atheris.Fuzz()


def _fuzz_in_subprocess(name, seconds):
    log = _make_output_directory(name) / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "fuzz", name, "--seconds", str(seconds), "--in-process"]
        failed = subprocess.run(command, stdout=output, stderr=output).returncode
    lines = log.read_text(errors="replace").splitlines()
    print(f"{name}: FAILED, see {log}" if failed else f"{name}:", *lines[-40 if failed else -2 :], sep="\n  ")
    return failed


def _make_output_directory(name):
    directory = Path("build/fuzz", name)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(FUZZERS)}; by default all")
    parser.add_argument("--seconds", type=int, default=600, help="for each fuzzer")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--replay", type=Path, metavar="FILE")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = options.names or list(FUZZERS)
    if unknown := set(names) - set(FUZZERS):
        parser.error(f"there is no fuzzer {unknown.pop()!r}")
    if options.replay:
        return load_fuzzer(names[0])[0](options.replay.read_bytes())
    if options.in_process:
        return _fuzz_in_process(names[0], options.seconds)
    with ThreadPoolExecutor(options.jobs) as pool:
        return int(any(list(pool.map(lambda name: _fuzz_in_subprocess(name, options.seconds), names))))


if __name__ == "__main__":
    sys.exit(main())
