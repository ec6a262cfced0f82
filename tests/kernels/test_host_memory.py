"""What the host has left, from the files in which Linux tells it."""

import sys

import pytest

from vaezoo._kernels import host_memory

GIB = 1 << 30
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has these files.")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CUDA devices.")
def test_this_machine_tells_its_memory():
    assert 16 << 20 < host_memory.available() < 1 << 50


@on_linux
@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GIB}, 20),
        ("0::/job/step", {"job/memory.max": 8 * GIB, "job/memory.current": 5 * GIB}, 3),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 7 * GIB, "memory.stat": f"anon 1\ninactive_file {GIB}"}, 2),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": 6 * GIB, "memory/a/memory.usage_in_bytes": GIB}, 5),
    ],
)
def test_a_containers_limit_counts(group, files, expected, tmp_path, monkeypatch):
    system = {"meminfo": "MemFree: 5 kB\nMemAvailable:   20971520 kB", "self/status": "", "self/cgroup": group}
    for name, text in (system | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
        (tmp_path / name).with_name("memory.stat").touch()
    monkeypatch.setattr(host_memory, "PROC", tmp_path)
    monkeypatch.setattr(host_memory, "CONTROL_GROUPS", tmp_path)
    assert host_memory.available() == expected * GIB
