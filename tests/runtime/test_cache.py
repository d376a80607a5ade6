"""The disk cache is never stale, never in the way, and holds nothing but JSON."""

import gc
import json
import os
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from runtime.sources import output_of, start_python

import phobos
from phobos import PerformanceWarning
from phobos.runtime.compile import cache
from phobos.runtime.compile.build import Unit
from phobos.syntax import make_source, parse_program

pytestmark = pytest.mark.usefixtures("cache_dir")

SOURCE = "fn change(x) = x + 1.0\n@launch(32) kernel k(X: tensor<f32>[8]) { X[:] = change(X[:]) }"


def result_of(kernel):
    kernel = phobos.parse(kernel).k if isinstance(kernel, str) else kernel
    kernel(x := np.ones(8, np.float32), device="sim:sm_80")
    return x[0]


def test_a_second_load_compiles_nothing(compiles, cache_dir):
    assert [result_of(SOURCE), result_of(SOURCE)] == [2, 2] and len(compiles) == 1
    assert {json.loads(path.read_text())["format"] for path in cache_dir.rglob("*.*")} == {cache.FORMAT}


def test_compiling_leaves_the_cycle_collector_as_it_was():
    with pytest.raises(phobos.CompileError):
        result_of(SOURCE.replace("1.0", "unknown"))
    assert gc.isenabled()
    gc.disable()
    try:
        assert result_of(SOURCE) == 2 and not gc.isenabled()
    finally:
        gc.enable()


def test_what_the_program_has_frozen_stays_frozen():
    script = """
    import gc, phobos
    gc.freeze()
    phobos.parse("kernel k() {}").k.compile()
    print(gc.get_freeze_count() > 0, gc.isenabled())
    """
    assert output_of(start_python(script)) == "True True\n"


def test_an_edited_function_and_a_namesake_run_their_own_code():
    assert [result_of(SOURCE.replace("1.0", step)) for step in ("1.0", "2.0", "1.0")] == [2, 3, 2]


def test_an_edited_library_runs():
    def against(library):
        programs = (parse_program(make_source(text)) for text in (SOURCE.partition("\n")[2], library))
        return phobos.Kernel(Unit(*programs), "k")

    assert [result_of(against(f"fn change(x) = x * {factor}")) for factor in (3.0, 4.0)] == [3, 4]


@pytest.mark.parametrize("edited", ["codegen/entry.py", "std/*.ph"])
def test_editing_the_compiler_or_its_library_changes_every_key_but_the_tuners(tmp_path, monkeypatch, edited):
    package = shutil.copytree(Path(phobos.__file__).parent, tmp_path / "phobos", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(cache, "__file__", str(package / "runtime/compile/cache.py"))
    monkeypatch.setattr(cache, "compiler_digest", cache.compiler_digest.__wrapped__)
    before = phobos.parse(SOURCE).k.unit
    keys = before.digest, before.meaning
    with next(package.glob(edited)).open("a") as file:
        file.write("\n")
    after = phobos.parse(SOURCE).k.unit
    assert after.digest != keys[0] and after.meaning == keys[1]


def test_every_row_count_takes_a_handful_of_compiles(compiles):
    kernel = phobos.parse("@launch(32) kernel k(X: tensor<f32>[N]) { X[ctx.block.x * 512 :+ 512] = 0.0 }").k
    buffer = np.zeros(512, np.float32)
    for size in range(1, 501):
        kernel.prepare(buffer[:size], device="sim:sm_80")
    assert len(compiles) <= 3


@pytest.mark.parametrize(
    "damage",
    [lambda text: text[: len(text) // 2], lambda text: "", lambda text: "[]", lambda text: text.replace("32", "64")],
)
def test_a_damaged_entry_is_a_miss(cache_dir, compiles, damage):
    result_of(SOURCE)
    for path in cache_dir.rglob("*.json"):
        path.write_text(damage(path.read_text()))
    assert [result_of(SOURCE), result_of(SOURCE)] == [2, 2] and len(compiles) == 2


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # the superuser may write to a read-only folder, but not below a file
    monkeypatch.setenv("PHOBOS_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.warns(PerformanceWarning, match="cannot write to the cache") as caught:
        assert [result_of(SOURCE), result_of(SOURCE)] == [2, 2]
    assert len(caught) == 1


def test_the_entries_used_longest_ago_go_first_and_tuning_last(cache_dir, monkeypatch):
    keys = [cache.digest(number) for number in range(6)]
    for age, key in enumerate(keys):
        cache.write("tuned" if age == 5 else "compiled", key, {"ptx": "x" * 300_000})
        os.utime(next(cache_dir.rglob(f"{key}.json")), (1000 - age, 1000 - age))
    (stranger := cache_dir / f"v{cache.FORMAT}/compiled/notes.txt").write_text("x" * 2**21)
    cache.read("compiled", keys[3])
    monkeypatch.setenv("PHOBOS_CACHE_MB", "1")
    for number in range(16):
        cache.write("compiled", cache.digest("small", number), {})
    assert [key for key in keys if next(cache_dir.rglob(f"{key}.json"), None)] == [keys[0], keys[3], keys[5]]
    assert stranger.exists()


def test_eight_threads_on_an_empty_cache(compiles):
    shared = phobos.parse(SOURCE).k
    with ThreadPoolExecutor(8) as threads, warnings.catch_warnings(action="error"):
        assert list(threads.map(result_of, [shared, SOURCE] * 4)) == [2] * 8
    assert len(compiles) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_eight_forked_processes_share_an_empty_cache_and_the_next_imports_no_compiler(cache_dir):
    prelude = f"""
    import os, sys, numpy, phobos
    kernel, x = phobos.parse({SOURCE!r}).k, numpy.ones(8, "f4")
    """
    forks = """
    import phobos.check, phobos.compiler, phobos.sim
    for _ in range(8):
        if not os.fork():
            kernel(x, device="sim:sm_80")
            os._exit(int(x.sum()))
    print(*(os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(8)))
    """
    assert output_of(start_python(prelude + forks, PYTHONWARNINGS="error::UserWarning")).split() == ["16"] * 8
    assert not list(cache_dir.rglob("*.tmp"))
    again = """
    kernel(x, device="sim:sm_80")
    print(x.sum(), *{"xdsl", "llvmlite", "rich", "torch", "cuda.bindings.driver"} & set(sys.modules))
    """
    assert output_of(start_python(prelude + again)).split() == ["16.0"]


def test_racing_writers_agree_on_the_first():
    key = cache.digest("one result")
    with ThreadPoolExecutor(8) as threads:
        seen = threads.map(
            lambda n: cache.write("tuned", key, {"n": n}, replace=False) and cache.read("tuned", key), range(8)
        )
        assert len({value["n"] for value in seen}) == 1


def test_defining_kernels_starts_nothing():
    script = "import sys, phobos.lang; print(*{'xdsl', 'llvmlite', 'cuda.bindings.driver'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
