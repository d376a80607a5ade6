"""A child that is forked while another thread is inside Phobos."""

import os

import pytest
from runtime.sources import output_of, start_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# For each place, a thread lingers there while the main one forks. The first two are still importing.
SCRIPT = """
import faulthandler, gc, os, sys, threading, time
import numpy as np, phobos

def launch(number):
    x = np.zeros(64, "f4")
    phobos.parse("kernel k(X: tensor<f32>[64]) { X[:] += %d.0 }" % number).k(x, device="sim:sm_80")
    return (x == number).all()

PLACES = [
    ("phobos/runtime/kernel.py", "<module>"),
    ("phobos/sim/__init__.py", "<module>"),
    ("phobos/runtime/compile/build.py", "meaning"),
    ("phobos/codegen/back_end.py", "run_llvm"),
    ("llvmlite/binding/ffi.py", "__exit__"),
]
for number, (file, function) in enumerate(PLACES, 1):
    arrived = threading.Event()

    def linger(frame, event, argument):
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file) and not arrived.is_set():
            arrived.set()
            time.sleep(0.2)

    def work():
        sys.settrace(linger)
        phobos.parse if number == 1 else launch(number)

    (thread := threading.Thread(target=work)).start()
    assert arrived.wait(120), function
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        os._exit(0 if launch(-number) and gc.isenabled() else 1)
    assert os.waitpid(child, 0)[1] == 0, f"a child that was forked in {file} did not finish"
    thread.join()
print("done")
"""


def test_a_child_compiles_wherever_the_other_thread_was(tmp_path):
    assert output_of(start_python(SCRIPT, PHOBOS_CACHE_DIR=str(tmp_path))) == "done\n"
