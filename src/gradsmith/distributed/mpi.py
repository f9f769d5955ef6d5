"""The ranks of an MPI job: their votes, and the host entries through which native code reaches MPI.

Everything that ranks do together starts with a vote, which a rank that has failed or is leaving
joins too. So no rank ever enters an exchange that another will miss.
"""

from __future__ import annotations

import atexit
import os
import pickle
import time
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from gradsmith.codegen.abi import COLLECTIVE_SLOTS
from gradsmith.distributed.config import ParallelConfig
from gradsmith.distributed.mpi_binding import load_binding
from gradsmith.errors import Error, InvalidValueError, UnsupportedError
from gradsmith.ir import Array
from gradsmith.runtime.platform import resources
from gradsmith.runtime.threads import pool as threads
from gradsmith.target import Target, common_target

_READY, _FAILED, _LEAVING = range(3)
_BALLOT = 4  # int64s: the status, the purpose, and two that the purpose explains
_EAGER_SECONDS = 0.02  # a rank that is later than this for a vote is compiling, or reading data
_VOTED = "_every_rank_raises"  # marks an error that needs no further vote
# Open MPI's settings by which a user places ranks, as its versions 4 and 5 name them.
_PLACEMENTS = (
    "OMPI_MCA_hwloc_base_binding_policy", "OMPI_MCA_hwloc_base_cpu_list",
    "OMPI_MCA_hwloc_base_cpu_set", "OMPI_MCA_rmaps_base_mapping_policy",
    "OMPI_MCA_rmaps_rank_file_path", "OMPI_MCA_orte_rankfile",
    "PRTE_MCA_hwloc_default_binding_policy", "PRTE_MCA_rmaps_default_mapping_policy",
)  # fmt: skip


def digest(value: object) -> int:
    """A number by which ranks can compare `value`."""
    return zlib.crc32(repr(value).encode())


def raised_everywhere(error: Exception) -> Exception:
    setattr(error, _VOTED, True)
    return error


def idle_cpus_advice(bindings: Sequence[set[int]]) -> str | None:
    """How to use the CPUs that Open MPI leaves idle, if it does. `bindings` are a host's ranks'.

    A binding is never widened, because not every way of asking for one can be seen from here.
    """
    if "OMPI_COMM_WORLD_SIZE" not in os.environ or any(name in os.environ for name in _PLACEMENTS):
        return None
    used, usable = len(set().union(*bindings)), len(resources.unbound_cpus())
    usable, requested = resources.cpus_within_quota(usable), threads.requested_threads()
    if used >= usable or (requested and requested * len(bindings) <= used):
        return None
    return (
        f"Open MPI has bound this host's ranks to {used} of its {usable} CPUs; "
        "to use them all, start the job with mpiexec --bind-to none"
    )


class World:
    """All the ranks of the job."""

    def __init__(self) -> None:
        if os.name == "nt":
            raise UnsupportedError("ranks do not run on Windows", hint="run the job under WSL")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UnsupportedError(
                f"several ranks need mpi4py and an MPI library: {error}",
                hint='pip install "gradsmith[mpi]", and also mpich if the machine has no MPI',
            ) from None
        self.mpi: Any = MPI
        self.comm = self.mpi.COMM_WORLD.Dup()
        self.comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)  # native code could do nothing better
        self.rank, self.size = self.comm.rank, self.comm.size
        self._gone: str | None = None
        self._pid = os.getpid()
        host = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        own = resources.allowed_cpus()
        bindings = host.allgather(own)
        threads.share_cpus(sum(not own.isdisjoint(theirs) for theirs in bindings))
        self.advice = idle_cpus_advice(bindings) if host.rank == 0 else None
        host.Free()
        atexit.register(self._leave)

    def _leave(self) -> None:
        if self._gone is None and os.getpid() == self._pid and not self.mpi.Is_finalized():
            self._poll(_LEAVING, 0, 0, 0)

    def wait(self, request: Any, may_sleep: bool = False) -> None:
        # MPI's own waits spin, which starves the rank that they wait for if it shares the core.
        patience = time.monotonic() + _EAGER_SECONDS
        while not request.Test():
            if may_sleep and time.monotonic() > patience:
                time.sleep(_EAGER_SECONDS / 20)
            else:
                os.sched_yield()

    def _poll(self, *ballot: int) -> list[list[int]]:
        own, every = np.array(ballot, np.int64), np.empty((self.size, _BALLOT), np.int64)
        self.wait(self.comm.Iallgather(own, every), may_sleep=True)
        ballots: list[list[int]] = every.tolist()
        for rank, (status, *_) in enumerate(ballots):
            if status == _LEAVING:
                self._gone = f"rank {rank} has left the job, so the others cannot go on"
        return ballots

    def vote(self, purpose: str, first: int = 0, second: int = 0) -> list[list[int]]:
        """Every rank's two numbers. It raises on all ranks unless all are ready for `purpose`."""
        ballots = [] if self._gone else self._poll(_READY, digest(purpose), first, second)
        if self._gone:
            raise raised_everywhere(Error(self._gone))
        if any(status == _FAILED for status, *_ in ballots):
            raise raised_everywhere(self._first_failure(None))
        if others := [rank for rank, each in enumerate(ballots) if each[1] != digest(purpose)]:
            error = InvalidValueError(
                f"rank {self.rank} is about to {purpose}, but rank {others[0]} is not",
                hint="every rank must make the same calls, in the same order",
            )
            raise raised_everywhere(error)
        return [each[2:] for each in ballots]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the body raises on this rank, the others raise at their next vote."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, _VOTED) and not self._gone:
                raised_everywhere(error)
                self._poll(_FAILED, 0, 0, 0)
                if not self._gone:
                    self._first_failure(error)
            raise

    def _first_failure(self, own: Exception | None) -> Error:
        report = None
        if isinstance(own, Error) and type(own).__init__ is Error.__init__:
            report = type(own), own.message, own.hint, own.where
        elif own is not None:
            report = Error, f"{type(own).__name__}: {own}", None, None
        reports = self.gather_objects(report)
        rank, (kind, message, hint, where) = next(x for x in enumerate(reports) if x[1])
        error: Error = kind(f"on rank {rank}: {message}", hint=hint, where=where)
        return error

    def gather_objects(self, value: Any) -> list[Any]:
        """Every rank's `value`. Like `broadcast`, it needs a vote before it."""
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        own, sizes = np.array([data.size], np.int64), np.empty(self.size, np.int64)
        self.wait(self.comm.Iallgather(own, sizes))
        parts = [data if r == self.rank else np.empty(n, np.uint8) for r, n in enumerate(sizes)]
        for rank, part in enumerate(parts):
            self.broadcast(part, rank)
        return [pickle.loads(part.tobytes()) for part in parts]

    def common_target(self, own: Target) -> Target:
        """One target for all ranks, so that their copies of a weight round alike."""
        self.vote("choose a target")
        return common_target(self.gather_objects(own))

    def broadcast(self, array: Array, root: int) -> None:
        """Fill a contiguous array from that of `root`, in pieces that MPI can count."""
        data, most = array.reshape(-1).view(np.uint8), 1 << 30
        for start in range(0, data.size, most):
            self.wait(self.comm.Ibcast(data[start : start + most], root))


class Ranks:
    """The job as a mesh. `host` holds its entries for the host table."""

    def __init__(self, world: World, model_parallel: int) -> None:
        self.world = world
        data, model = divmod(world.rank, model_parallel)
        groups = world.comm.Split(model, data), world.comm.Split(data, model), world.comm.Dup()
        self._library = load_binding(world.mpi, groups)
        self.host: Sequence[int] = [self._library[name] for name in COLLECTIVE_SLOTS]


_world, _ranks = cache(World), cache(Ranks)


def join(config: ParallelConfig) -> Ranks:
    """The job's ranks, arranged as `config` says. Every rank must call it."""
    world = _world()
    with world.failing_together():
        if world.size != config.ranks:
            raise InvalidValueError(
                f"a mesh of {config.data_parallel} x {config.model_parallel} needs {config.ranks} "
                f"rank{'s' * (config.ranks != 1)}, but this job has {world.size}",
                hint=f"start it with mpiexec -n {config.ranks}",
            )
        advice, world.advice = world.advice, None
        if advice:
            warnings.warn(advice, stacklevel=2)
    world.vote(f"join {config}")
    return _ranks(world, config.model_parallel)


def is_alone(config: ParallelConfig) -> bool:
    """Whether both the mesh and the job, as its launcher says, are one rank, which needs no MPI."""
    names = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
    return config.ranks == 1 and all(os.environ.get(name, "1") == "1" for name in names)
