"""A whole `oarlock check` of an op and its gradient, from an empty cache."""

import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "custom_op" / "rms_norm.cc"


def memory_of(pid):
    """The bytes that a process and all below it hold, with shared pages counted once."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        own = sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0
    return own + sum(memory_of(child) for text in lists for child in text.split())


def test_check_of_a_typical_op(race, tmp_path_factory):
    peaks = [0]

    def check(cache):
        command = [sys.executable, "-m", "oarlock.cli", "check", EXAMPLE, "--device=cpu"]
        environment = {**os.environ, "OARLOCK_CACHE": str(cache), "CCACHE_DISABLE": "1"}
        ended = threading.Event()
        start = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:

            def watch():
                while not ended.wait(0.1):
                    peaks.append(memory_of(process.pid))

            threading.Thread(target=watch).start()
            report = process.communicate()[0].decode()
        ended.set()
        assert "passed, also under AddressSanitizer and ThreadSanitizer" in report, report
        return time.perf_counter() - start

    caches = []

    def cold():
        caches.append(tmp_path_factory.mktemp("cache"))
        return check(caches[-1])

    seconds = race({"cold": cold, "warm": lambda: check(caches[-1])}, rounds=2, self_timed=True)
    race.report("seconds, with every build", seconds["cold"], at_most=20)
    race.report("MiB, all processes together", max(peaks) / 2**20, at_most=1024)


def test_check_of_a_typical_cuda_op(race, tmp_path_factory):
    corpus = Path(__file__).parent.parent / "tests" / "sdk" / "checker" / "cuda_corpus"

    def cold():
        folder = tmp_path_factory.mktemp("softmax")
        shutil.copy(corpus / "references.py", folder / "softmax_ref.py")
        source = shutil.copy(corpus / "softmax.cu", folder)
        command = [sys.executable, "-m", "oarlock.cli", "check", source]
        environment = {**os.environ, "OARLOCK_CACHE": str(folder / "cache"), "CCACHE_DISABLE": "1"}
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "cudasim" in done.stdout, done.stdout + done.stderr
        return time.perf_counter() - start

    seconds = race({"cold": cold}, rounds=1, self_timed=True)
    race.report("seconds, with every build", seconds["cold"], at_most=40)
