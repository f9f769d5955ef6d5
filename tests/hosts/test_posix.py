import pytest

from gradsmith.hosts import posix
from gradsmith.hosts.cores import Core

pytestmark = pytest.mark.posix


@pytest.mark.parametrize(
    ("capacities", "atoms", "slow"),
    [
        (None, None, []),
        (None, "4-5\n", [4, 5]),
        ([1024, 1024, 1024, 1024, 790, 380], None, [5]),
    ],
)
def test_cores_on_linux(tmp_path, monkeypatch, capacities, atoms, slow):
    files = {"system/cpu/online": "0-5\n", "cpu_atom/cpus": atoms}
    files["system/cpu/cpu0/cache/index2/size"] = "1280K\n"
    for cpu, siblings in enumerate(["0-1", "0-1", "2,3", "2,3", "4", "5"]):
        files[f"system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{siblings}\n"
        files[f"system/cpu/cpu{cpu}/cpu_capacity"] = capacities and f"{capacities[cpu]}\n"
    for name, text in files.items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    monkeypatch.setattr(posix, "_DEVICES", tmp_path)
    monkeypatch.setattr(posix, "_IS_MAC", False)
    groups = [[0, 1], [2, 3], [4], [5]]
    assert posix.cores() == [Core(frozenset(cpus), cpus[0] in slow) for cpus in groups]
    assert posix.l2_bytes() == 1280 * 1024


M1 = {"hw.nperflevels": 2, "hw.perflevel0.name": b"Performance\0"}
M1 |= {"hw.perflevel1.name": b"Efficiency\0"}
M1 |= {f"hw.perflevel{n}.{kind}cpu": 4 for n in (0, 1) for kind in ("physical", "logical")}


@pytest.mark.parametrize(
    ("values", "cores"),
    [
        (M1, [({cpu}, cpu >= 4) for cpu in range(8)]),
        ({"hw.physicalcpu": 2, "hw.logicalcpu": 4}, [({0, 2}, False), ({1, 3}, False)]),
    ],
)
def test_cores_on_macos(monkeypatch, values, cores):
    raw = {k: v.to_bytes(4, "little") if isinstance(v, int) else v for k, v in values.items()}
    monkeypatch.setattr(posix, "_sysctl", lambda name: raw.get(name, b""))
    monkeypatch.setattr(posix, "_IS_MAC", True)
    assert posix.cores() == cores
