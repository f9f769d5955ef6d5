import pytest

from gradsmith.hosts.cores import Core, useful_threads


def processor(fast, slow=0, hyperthreads=1):
    cores = [Core(frozenset(range(n, fast * hyperthreads, fast))) for n in range(fast)]
    return cores + [Core(frozenset([fast * hyperthreads + n]), True) for n in range(slow)]


@pytest.mark.parametrize(
    ("cores", "allowed", "threads"),
    [
        (processor(8), range(8), 8),
        (processor(8, hyperthreads=2), range(16), 8),
        (processor(8, hyperthreads=2), [0, 8, 1, 9, 2], 3),
        (processor(1, hyperthreads=2), range(2), 2),
        (processor(4), [3], 1),
        (processor(4, 4), range(8), 4),
        (processor(6, 8, 2), range(20), 6),
        (processor(2, 8, 2), range(12), 10),
        (processor(4, 4), range(4, 8), 4),
        ([], range(5), 5),
    ],
)
def test_a_thread_for_each_core_that_helps(cores, allowed, threads):
    assert useful_threads(cores, set(allowed)) == threads
