import pytest

from gradsmith.distributed.mpi import idle_cpus_advice
from gradsmith.runtime.platform import resources
from gradsmith.runtime.threads import pool as threads

V1 = {
    "cpu.cfs_quota_us": "250000\n",
    "cpu.cfs_period_us": "100000\n",
    "memory.limit_in_bytes": "7\n",
}
V2 = {"cpu.max": "250000 100000\n", "memory.max": "7\n"}
UNLIMITED = V1 | {"cpu.cfs_quota_us": "-1\n", "memory.limit_in_bytes": f"{1 << 62}\n"}
UNLIMITED |= {"cpu.max": "max 100000\n", "memory.max": "max\n"}


@pytest.mark.parametrize(
    ("names", "kind", "limits"), [("cpu,memory", "cgroup", V1), ("", "cgroup2", V2)]
)
@pytest.mark.parametrize(
    ("root", "limited"),
    [("/", "slurm/job"), ("/", "slurm/job/task"), ("/slurm", "job"), ("/x", "")],
)
@pytest.mark.posix
def test_limits_of_nested_control_groups(tmp_path, monkeypatch, names, kind, limits, root, limited):
    mount = tmp_path / "control groups"
    for folder in ("", "slurm", "slurm/job", "slurm/job/task", "job", "job/task"):
        (mount / folder).mkdir()
        for name, text in (limits if folder == limited else UNLIMITED).items():
            (mount / folder / name).write_text(text)
    point = str(mount).replace(" ", "\\040")
    (tmp_path / "cgroup").write_text(f"5:cpuset:/other\n0:{names}:/slurm/job/task\n")
    (tmp_path / "mountinfo").write_text(
        f"3 2 0:1 {root} {point} rw shared:4 - {kind} x rw,{names}\n"
    )
    monkeypatch.setattr(resources, "_PROCESS", tmp_path)
    assert [resources.cpus_within_quota(count) for count in (2, 64)] == [2, 3]
    assert resources.machine_bytes() == 7


@pytest.mark.parametrize(("text", "count"), [("3", 3), (" 4,2", 4), ("0", 7), ("", 7), ("x", 7)])
def test_omp_num_threads_is_the_default(monkeypatch, text, count):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    monkeypatch.setattr(threads, "available_cpus", lambda: 7)
    monkeypatch.setattr(threads, "_wanted", None)
    assert threads.num_threads() == count
    monkeypatch.setattr(threads, "_wanted", 5)
    assert threads.num_threads() == 5


def test_advice_comes_only_where_open_mpi_chose_to_leave_cpus_idle(monkeypatch):
    before, bound = resources.allowed_cpus(), [{0}, {1}]
    assert resources.unbound_cpus() >= before == resources.allowed_cpus()
    monkeypatch.setattr(resources, "unbound_cpus", lambda: set(range(8)))
    monkeypatch.setattr(resources, "cpus_within_quota", lambda count: count)
    monkeypatch.setattr(threads, "_wanted", None)
    assert idle_cpus_advice(bound) is None
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert "2 of its 8 CPUs" in idle_cpus_advice(bound)
    assert idle_cpus_advice([set(range(8))] * 2) is None
    for name, value in [("OMP_NUM_THREADS", "1"), ("OMPI_MCA_hwloc_base_binding_policy", "core")]:
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert idle_cpus_advice(bound) is None
