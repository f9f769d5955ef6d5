"""The kernels that exchange tensors between ranks: one starts the exchange, and one waits for it.

They call the host table's collectives (codegen/abi.py). `group`, `type` and `reduction` are
positions in GROUPS, WIRE_TYPES and REDUCTIONS; `counts` and `starts` hold an int32 for each rank.

A reduce-scatter only deals the parts out, and each rank sums what it gets. MPI's own allocates and
adds far more slowly, and in an order that depends on the library.
"""

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import Counter, product
from gradsmith.ir.dtypes import itemsize
from gradsmith.loops.nests import nest
from gradsmith.loops.scalars import Buffer, cast, index_value
from gradsmith.loops.statements import HostCall, Pointer, Store
from gradsmith.lower.kernel import HOST, Kernel, KernelContext, KernelSpec, Ordering
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.collectives import GROUPS, REDUCTIONS, SUMMABLE, reduce_scatter

WIRE_TYPES = (*SUMMABLE, "int8", "int16")
_REQUEST = 2  # the int32s that MPI's handle takes; the counts and starts follow it


def lower_exchange(call: Call, stages: StageBuilder) -> Tensor:
    if not call.attrs.turn:
        raise UnsupportedError(
            f"{call.op.name} among several ranks is for the sharding pass to insert",
            hint="say how tensors are split with shard, and give the trainer a parallel_config",
            where=str(call.origin),
        )
    x = call.args[0]
    source, *bounds = (stages.dense(arg).buffer for arg in call.args)
    ranks = int(call.args[1].shape[0]) - 1 if bounds else 0
    result, size = stages.allocate(call.shape, call.dtype), call.tensor_type.size
    sums = call.op is reduce_scatter
    received = stages.allocate((ranks, size), call.dtype).buffer if sums else result.buffer
    request = stages.allocate((_REQUEST + 4 * ranks,), "int32").buffer
    start = Start(
        call.op.name,
        request,
        (source, received),
        x.tensor_type.size,
        call.attrs.over,
        call.attrs.get("reduction", "add"),
        bounds[0] if bounds else None,
        ranks,
        product(x.shape[1:]),
        size if sums else None,
    )
    commits = bool(call.attrs.get("commits"))
    stages.add(start, Ordering(turn=call.attrs.turn, commits=commits))
    stages.add(Wait(request, source, received), Ordering(waits=True, commits=commits))
    if sums:
        stages.combine_parts(result.buffer, received, ranks, "add")
    return result


class Start(KernelSpec):
    name: str
    output: Buffer  # the request
    operands: tuple[Buffer, Buffer]  # the source and the result
    size: Dim  # of the source
    group: str
    reduction: str
    bounds: Buffer | None
    ranks: int
    row_size: Dim
    own_size: Dim | None  # of each part that this rank gets, if they are dealt out

    def generate(self, context: KernelContext) -> Kernel:
        request, source = self.output, self.operands[0]
        dtype = source.dtype if source.dtype in SUMMABLE else f"int{8 * itemsize(source.dtype)}"
        group, type_ = GROUPS.index(self.group), WIRE_TYPES.index(dtype)
        args = (Pointer(request), *map(Pointer, self.operands), self.size, group, type_)
        if self.bounds is None:
            reduction = REDUCTIONS.index(self.reduction)
            return Kernel(self.name, [HostCall(HOST, self.name, (*args, reduction))])
        rank = Counter("rank", self.ranks)
        low, high = (self.bounds[rank.dim + n] * index_value(self.row_size) for n in (0, 1))
        entries = [high - low, low]
        if self.own_size is not None:
            entries += [index_value(self.own_size), index_value(rank.dim * self.own_size)]
        tables = [Pointer(request, _REQUEST + n * self.ranks) for n in range(len(entries))]
        stores = [
            Store(request, table.index + rank.dim, cast(entry, "int32"))
            for table, entry in zip(tables, entries, strict=True)
        ]
        start = HostCall(HOST, self.name, (*args, *tables))
        return Kernel(self.name, [*nest([rank], stores), start])


class Wait(KernelSpec):
    """It names the source too, which must stay as it is until the exchange is over."""

    request: Buffer
    source: Buffer
    output: Buffer

    def generate(self, context: KernelContext) -> Kernel:
        return Kernel("wait", [HostCall(HOST, "wait", (Pointer(self.request),))])
