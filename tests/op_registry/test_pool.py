import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import oarlock as ol
from oarlock.op_registry import introspection


@given(n=st.integers(1, 3000), grain=st.integers(-1, 700), threads=st.integers(1, 9))
def test_chunks_cover_the_range_once_and_keep_their_grain(forms, n, grain, threads):
    got = introspection.run(forms.chunks, {"n": n, "grain": grain}, threads=threads)
    starts, sizes = np.unique(got["starts"], return_counts=True)
    assert (got["visits"] == 1).all()
    assert (sizes[:-1] >= grain).all()
    assert (len(starts) > 1) == (threads > 1 and n > max(grain, 1))
    assert (got["inner"][starts] == 1).all(), "a nested loop is one inline chunk"


def test_a_call_gets_all_its_threads(in_new_process):
    assert in_new_process("ol.set_num_threads(5); print(forms.meet(5))") == "5"


def test_many_callers_share_the_pool(forms, set_threads):
    set_threads(3)

    def visit(n):
        return all((forms.chunks(n, 1)[0] == 1).all() for _ in range(200))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(visit, range(50, 62)))


def test_python_runs_while_a_kernel_does(in_new_process):
    assert (
        in_new_process("""
        import threading
        flags = np.zeros(2, np.int64)
        kernel = threading.Thread(target=forms.handshake, args=[flags])
        kernel.start()
        while not flags[0]:
            pass
        flags[1] = 1
        kernel.join()
        print(flags)
    """)
        == "[1 1]"
    )


def test_the_process_ends_cleanly_under_a_calling_daemon_thread(in_new_process):
    assert (
        in_new_process("""
        import threading, time
        def call():
            while True:
                forms.chunks(100, 1)
        for _ in range(4):
            threading.Thread(target=call, daemon=True).start()
        time.sleep(0.05)
        print("done")
    """)
        == "done"
    )


def test_a_forked_child_has_threads_of_its_own(in_new_process):
    assert (
        in_new_process("""
        import os, signal
        ol.set_num_threads(3)
        forms.meet(3)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(forms.meet(3)))
        print(os.waitstatus_to_exitcode(os.wait()[1]), forms.meet(3))
    """)
        == "3 3"
    )


def test_idle_workers_sleep(in_new_process):
    states = in_new_process("""
        import pathlib, time
        ol.set_num_threads(3)
        forms.meet(3)
        def states():
            stats = [task.read_text() for task in pathlib.Path("/proc/self/task").glob("*/stat")]
            return "".join(stat.split()[2] for stat in stats if "(oarlock)" in stat)
        for _ in range(100):
            if states() != "SS":
                time.sleep(0.05)
        print(states())
    """)
    assert states == "SS"


@pytest.mark.parametrize(
    ("settings", "cpus", "expected"),
    [
        ({}, 1, "1"),
        ({"OMP_NUM_THREADS": "1,4"}, None, "1"),
        ({"OMP_NUM_THREADS": "64"}, 1, "1"),
        ({"OMP_NUM_THREADS": "1", "OARLOCK_NUM_THREADS": "7"}, None, "7"),
        ({"OARLOCK_NUM_THREADS": "2x"}, None, "OARLOCK_NUM_THREADS is '2x', expected a number"),
    ],
)
def test_the_default_follows_settings_and_affinity(in_new_process, settings, cpus, expected):
    code = f"""
        import os
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cpus}])
        try:
            print(forms.meet(1))
        except ValueError as error:
            print(error)
    """
    assert in_new_process(code, env=os.environ | settings).split(" from 1")[0] == expected


@pytest.mark.parametrize("threads", [0, -1, 1025])
def test_an_impossible_number_of_threads_is_refused(threads):
    with pytest.raises(ValueError, match="expected 1 to 1024"):
        ol.set_num_threads(threads)
