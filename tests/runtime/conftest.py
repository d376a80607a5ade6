import pytest
from runtime import mock_gpu

from phobos.runtime import driver


@pytest.fixture
def cache_dir(monkeypatch, tmp_path):
    """An empty cache."""
    monkeypatch.setenv("PHOBOS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The jobs that reach the compiler in this process."""
    from phobos.runtime.compile import build, workers

    jobs, real = [], build.compile_job

    def counted(job):
        jobs.append(job)
        return real(job)

    monkeypatch.setattr(build, "compile_job", counted)
    monkeypatch.setattr(workers, "compile_job", counted)
    return jobs


@pytest.fixture
def gpu(monkeypatch):
    """A mock of the driver, which `cuda` then runs on. The tuner compiles in this process, and never rests."""
    from phobos.runtime import timer
    from phobos.runtime.tune import search

    mock_gpu.require_mock()
    monkeypatch.setattr(search, "worker_count", lambda: 1)
    monkeypatch.setattr(timer, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(timer, "REST_SECONDS", 0)
    mock = mock_gpu.MockGpu()
    driver.forget()
    mock_gpu.activate(mock)
    yield mock
    mock_gpu.activate(None)
    driver.forget()
    assert mock.bugs == []
