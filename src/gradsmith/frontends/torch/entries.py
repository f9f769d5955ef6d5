"""Entries of the disk cache that depend on what some Python has read.

As in ccache's direct mode, a first entry lists what such a trace has read, and the present values
of all that are the key of a second, which has the result.
"""

import importlib
import pickle
import sys
from collections.abc import Callable
from typing import NamedTuple

from gradsmith.driver.cache import find, keep
from gradsmith.frontends.torch.digest import Digest, OpaqueError
from gradsmith.frontends.torch.reads import Reads
from gradsmith.frontends.torch.snapshot import is_users


class FoundEntry(NamedTuple):
    data: bytes
    digest: Digest  # with the reads


def find_entry(outline: bytes, digest: Callable[[], Digest]) -> FoundEntry | None:
    """`outline` is the key of the list. `digest` is taken only if there is one."""
    if (listing := find(b"reads" + outline)) is None:
        return None
    reads, libraries = pickle.loads(listing)
    try:
        for name in libraries:  # some are imported only when the model runs
            importlib.import_module(name)
        whole = digest().with_reads(reads)
    except (ImportError, OpaqueError):
        return None
    data = find(b"trace" + outline + whole.key)
    return None if data is None else FoundEntry(data, whole)


def keep_entry(outline: bytes, reads: Reads, whole: Digest, data: bytes) -> None:
    libraries = sorted(x for x in whole.modules if x in sys.modules and not is_users(x))
    keep(b"trace" + outline + whole.key, data)
    keep(b"reads" + outline, pickle.dumps((reads, libraries)))
