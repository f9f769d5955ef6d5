"""The kernel that validates values, before anything is changed."""

from gradsmith.ir import Call, Dim
from gradsmith.ir.dims import Counter
from gradsmith.ir.dtypes import is_float
from gradsmith.loops.indexing import delinearize
from gradsmith.loops.nests import across_lanes, nest, vector_loop, when
from gradsmith.loops.scalars import Buffer, Local, Rewriter, Scalar, cast, index_value, number
from gradsmith.loops.statements import Assign, Pointer, Return, Statement, Store, View
from gradsmith.lower.kernel import FAILURE, STATUS, Kernel, KernelContext, KernelSpec, Ordering
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.primitives.markers import Check


def lower_check(call: Call, stages: StageBuilder) -> Tensor:
    rules, (read,) = Check.of(call), stages.readers(call)
    position = Counter("position", call.tensor_type.size)
    at = delinearize(position.dim, call.shape)
    tensor = stages.allocate(call.shape, call.dtype)
    value, subject = rules.lower(at, read), read(at)
    spec = CheckSpec(tensor.buffer, value, subject, rules.passes(subject), rules.bound(), position)
    stages.add(spec, Ordering(can_fail=True))
    return tensor


class CheckSpec(KernelSpec):
    """Stores `value` for each `position`, and fails at the first `subject` that does not pass.

    The scratch memory then starts with that subject, as a float64 or an int64, and the int64 bound.
    """

    output: Buffer
    value: Scalar
    subject: Scalar
    passes: Scalar
    bound: Dim
    position: Counter

    def generate(self, context: KernelContext) -> Kernel:
        size = self.position.extent
        lanes = 1 if size == 1 else context.lanes("float32")
        failed = Local("failed", "int32", lanes)

        def copy(index: Dim) -> list[Statement]:
            at = Rewriter({self.position: index})
            flag = Assign(failed, failed | cast(~at(self.passes), "int32"))
            return [flag, Store(self.output, index, at(self.value))]

        value = Buffer("value", "float64" if is_float(self.subject.dtype) else "int64")
        bound = Buffer("bound", "int64")
        report: list[Statement] = [
            View(value, Pointer(FAILURE)),
            View(bound, Pointer(FAILURE, 8)),
            Store(value, 0, cast(self.subject, value.dtype)),
            Store(bound, 0, index_value(self.bound)),
            Return(STATUS.dim),
        ]
        search = nest([self.position], when(~self.passes, report))
        body = [
            Assign(failed, number(0, "int32")),
            *vector_loop("index", size, lanes, copy),
            *when(across_lanes("or", failed).ne(0), search),
        ]
        return Kernel("check", body)
