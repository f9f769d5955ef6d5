"""The backend for CPUs."""

from gradsmith.backends.cpu.attention.forward import lower_attention
from gradsmith.backends.cpu.checks import lower_check
from gradsmith.backends.cpu.collectives import lower_exchange
from gradsmith.backends.cpu.cross_entropy.lowering import LOGSUMEXP_OPS, lower_logsumexp
from gradsmith.backends.cpu.gemm.grouped import lower_grouped
from gradsmith.backends.cpu.gemm.lowering import lower_contraction
from gradsmith.backends.cpu.loop.lowering import lower_loop
from gradsmith.backends.cpu.loop_functions import lower_loop_call
from gradsmith.backends.cpu.row_updates import lower_row_update
from gradsmith.backends.cpu.rows import RowsSpec
from gradsmith.backends.cpu.scatter import lower_scan, lower_scatter
from gradsmith.backends.cpu.serial import lower_serial
from gradsmith.backends.cpu.winograd.lowering import lower_winograd
from gradsmith.lower.backend import Backend
from gradsmith.lower.nests.stages import lower_reduction
from gradsmith.ops.collectives import COLLECTIVES
from gradsmith.ops.definition import Kind, find_op
from gradsmith.ops.nn.attention import attention_backward, attention_forward
from gradsmith.ops.primitives.distinct import assign_rows
from gradsmith.ops.primitives.grouped import grouped_outer, grouped_product

CPU: Backend = Backend(
    lowerings={
        Kind.REDUCE: lower_reduction,
        Kind.CONTRACT: lambda *given: lower_winograd(*given) or lower_contraction(*given),
        Kind.SCATTER: lower_scatter,
        assign_rows: lower_row_update,
        Kind.SCAN: lower_scan,
        Kind.SERIAL: lower_serial,
        Kind.CHECK: lower_check,
        find_op("scan"): lambda call, stages: lower_loop(call, stages, CPU),
        find_op("run_loops"): lower_loop_call,
        **dict.fromkeys((attention_forward, attention_backward), lower_attention),
        **dict.fromkeys((grouped_product, grouped_outer), lower_grouped),
        **dict.fromkeys(LOGSUMEXP_OPS, lower_logsumexp),
        **dict.fromkeys(COLLECTIVES, lower_exchange),
    },
    rows_kernel=RowsSpec,
    parallel_cycles=12_000,  # a few microseconds, which is what waking the pool takes
)
