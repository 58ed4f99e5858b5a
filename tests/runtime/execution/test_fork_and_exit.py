"""Other threads may be anywhere in Oarlock when one forks, or when the process ends."""

import textwrap

import pytest
from graphs import in_new_process

import oarlock as ol

HELD = """
#include <oarlock/op.h>
#include <unistd.h>
static const pid_t parent = getpid();
static struct Table {
  volatile bool is_gone = false;
  ~Table() { is_gone = true, usleep(50000); }
} table;
void pack(ol::In<float> w) {
  ol::allocate_prepared<float>(1)[0] = w[0];
  if (getpid() == parent && write(int(w[0]), "!", 1)) pause();
}
void packed(ol::In<float>, ol::In<float>, ol::Out<float> y) { y[0] = ol::prepared<float>()[0]; }
void slow(ol::In<float>, ol::Out<float> y) {
  for (int i = 0; i < 100; ++i, usleep(1000)) y[0] = table.is_gone ? (_exit(3), 0) : 1;
}
OL_OP(packed, "(x: f32[1], w: f32[1]) -> (y: f32[1])", packed);
OL_PREPARE(packed, default, "(w)", pack);
OL_OP(slow, "(x: f32[1]) -> (y: f32[1])", slow);
"""
PRELUDE = f"""
import os, signal, threading, time
x = np.ones(1, "f")
held = lambda: ol.load_inline({HELD!r}, name="held")
nap = ol.define("nap(x: T[...]) -> (y: T[...])", lambda x: time.sleep(1e-4) or x)
stuck = ol.define("stuck(x: T[...]) -> (y: T[?])", lambda x: x, shape=lambda x: time.sleep(100))
start = lambda work: threading.Thread(target=work, daemon=True).start()
def works_in_child(work):
    if not (pid := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0
"""


def printed_by(code):
    ol.load_inline(HELD, name="held")
    return in_new_process(PRELUDE + textwrap.dedent(code))


def test_a_child_packs_the_weights_that_another_thread_was_packing():
    code = """
    entered, signal_entry = os.pipe()
    op, w = held().packed, np.float32([signal_entry])
    nodes = [rt.Node(op.name, {"x": "x", "w": "w"}, {}, {"y": "y"})]
    predictor = plain(nodes, "y", w=w)
    start(lambda: predictor.run({"x": x}))
    os.read(entered, 1)
    print(works_in_child(lambda: print(predictor.run({"x": x})["y"] == w, flush=True)))
    """
    assert printed_by(code) == "[ True]\nTrue"


def test_children_run_a_predictor_that_other_threads_keep_planning_and_profiling():
    code = """
    predictor = rt.Predictor(graph(chain("flip", 20), "y"), optimize=False, profile=True)
    def serve():
        for n in range(10**9):
            predictor.run({"x": ramp(1 + n % 300)})
            ol.registry["graph_ops.flip"]
    start(serve), start(serve)
    print(all(works_in_child(lambda: predictor.run({"x": x})) for _ in range(60)))
    """
    assert printed_by(code) == "True"


@pytest.mark.parametrize(
    "call",
    [
        "call = lambda: nap(x)",
        'p = rt.Predictor(rt.trace(lambda x: nap(nap(x)), x)); call = lambda: p.run({"x": x})',
        "op, strided = ops().flip, ramp(800, 800).T; call = lambda: op(strided)",
        "op = held().slow; call = lambda: op(x)",
        "op = held().slow; call = lambda: op(x); start(lambda: stuck(x)), start(lambda: stuck(x))",
    ],
    ids=[
        "a Python op",
        "one in a predictor",
        "numpy's copy",
        "a kernel that reads a static",
        "that and a shape function",
    ],
)
def test_the_process_ends_cleanly_while_daemon_threads_are_in(call):
    code = """
    def serve():
        while True:
            call()
    class Late:  # It lets the threads ask for the GIL while Python shuts down.
        def __del__(self, sleep=time.sleep):
            sleep(0.01)
    sys.late = Late()
    start(serve), start(serve)
    time.sleep(0.02)
    print("ending")
    """
    assert printed_by(call + textwrap.dedent(code)) == "ending"
