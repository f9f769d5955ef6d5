; The part of the C library that is the same for every model. code.py fills in the placeholders,
; and writes the tables:
;   @slots  a %Slot for each array: first those of the state file, in its order, then the frozen
;   @axes   for each slot, the size and the stride in bytes of its axes outside the contiguous run
;   @names  where a weight's name starts in the text of names, and its slot; the listed ones first
;   @culprits  where each name that a failure can blame starts in that text
;   @former for each array of a file in the former layout, its slot and 0, or -1 and its bytes

; state, its bytes, frozen, its bytes, scratch, its bytes, workers, then the host table
%Context = type {ptr, $size, ptr, $size, ptr, $size, $size, ptr, ptr}
; offset, bytes, bytes of a contiguous run, first axis, number of axes
%Slot = type {$size, $size, $size, $size, $size}
%Pair = type {$size, $size}
%Start = type {$size}

$tables

declare ptr @memcpy(ptr, ptr, $size)
declare ptr @memset(ptr, i32, $size)

define internal ptr @state_of(ptr %context) #2 {
  %state = load ptr, ptr %context
  ret ptr %state
}

; The frozen slots follow the line that holds the tag.
define internal ptr @frozen_of(ptr %context) #2 {
  %field = getelementptr %Context, ptr %context, i32 0, i32 2
  %block = load ptr, ptr %field
  %slots = getelementptr i8, ptr %block, i32 $alignment
  ret ptr %slots
}

define internal ptr @scratch_of(ptr %context) #2 {
  %field = getelementptr %Context, ptr %context, i32 0, i32 4
  %scratch = load ptr, ptr %field
  ret ptr %scratch
}

define internal ptr @host_of(ptr %context) #2 {
  %host = getelementptr %Context, ptr %context, i32 0, i32 7
  ret ptr %host
}

; One without a parallel_for, and zero if the number is unusable.
define internal $size @workers_of(ptr %context) #2 {
start:
  %callback.at = getelementptr %Context, ptr %context, i32 0, i32 8
  %callback = load ptr, ptr %callback.at
  %alone = icmp eq ptr %callback, null
  br i1 %alone, label %one, label %several
one:
  ret $size 1
several:
  %workers.at = getelementptr %Context, ptr %context, i32 0, i32 6
  %workers = load $size, ptr %workers.at
  %usable = icmp ule $size %workers, $most_workers
  %result = select i1 %usable, $size %workers, $size 0
  ret $size %result
}

; Where nothing is needed, any pointer will do.
define internal i32 @check_buffer(ptr %buffer, $size %bytes, $size %needed, $size %alignment) #2 {
  %address = ptrtoint ptr %buffer to $size
  %mask = sub $size %alignment, 1
  %rest = and $size %address, %mask
  %askew = icmp ne $size %rest, 0
  %null = icmp eq ptr %buffer, null
  %unusable = or i1 %askew, %null
  %short = icmp ult $size %bytes, %needed
  %unused = icmp eq $size %needed, 0
  %by_size = select i1 %short, i32 $BAD_SIZE, i32 $OK
  %by_pointer = select i1 %unusable, i32 $BAD_ARGUMENT, i32 %by_size
  %status = select i1 %unused, i32 $OK, i32 %by_pointer
  ret i32 %status
}

; The block whose pointer and size start at a field of the context.
define internal i32 @check_block(ptr %context, i32 %field, $size %needed) #2 {
  %block.at = getelementptr ptr, ptr %context, i32 %field
  %bytes.at = getelementptr ptr, ptr %block.at, i32 1
  %block = load ptr, ptr %block.at
  %bytes = load $size, ptr %bytes.at
  %status = call i32 @check_buffer(ptr %block, $size %bytes, $size %needed, $size $alignment)
  ret i32 %status
}

define internal i32 @check_scratch(ptr %context, $size %needed) #2 {
  %unsuited = icmp eq $size %needed, 0
  %by_block = call i32 @check_block(ptr %context, i32 4, $size %needed)
  %status = select i1 %unsuited, i32 $BAD_DIMS, i32 %by_block
  ret i32 %status
}

define internal i32 @check_memory(ptr %context) #2 {
start:
  %null = icmp eq ptr %context, null
  br i1 %null, label %done, label %state
state:
  %of_state = call i32 @check_block(ptr %context, i32 0, $size $state_bytes)
  %state.bad = icmp ne i32 %of_state, $OK
  %none_frozen = icmp eq $size $frozen_bytes, 0
  %settled = or i1 %state.bad, %none_frozen
  br i1 %settled, label %done, label %frozen
frozen:
  %of_frozen = call i32 @check_block(ptr %context, i32 2, $size $frozen_bytes)
  %frozen.bad = icmp ne i32 %of_frozen, $OK
  br i1 %frozen.bad, label %done, label %tagged
tagged:
  %slots = call ptr @frozen_of(ptr %context)
  %tag.at = getelementptr i8, ptr %slots, i32 -$alignment
  %tag = load i64, ptr %tag.at
  %ours = icmp eq i64 %tag, $tag
  %of_tag = select i1 %ours, i32 $OK, i32 $OTHER_MODEL
  br label %done
done:
  %status = phi i32 [$BAD_ARGUMENT, %start], [%of_state, %state], [%of_frozen, %frozen],
                    [%of_tag, %tagged]
  ret i32 %status
}

define internal i32 @check_loaded(ptr %context) #2 {
start:
  %of_memory = call i32 @check_memory(ptr %context)
  %bad = icmp ne i32 %of_memory, $OK
  br i1 %bad, label %fail, label %tagged
fail:
  ret i32 %of_memory
tagged:
  %state = load ptr, ptr %context
  %tag.at = getelementptr i8, ptr %state, $size $tag_offset
  %tag = load i64, ptr %tag.at
  %ours = icmp eq i64 %tag, $tag
  %status = select i1 %ours, i32 $OK, i32 $NOT_LOADED
  ret i32 %status
}

define $size @${name}_scratch_bytes(ptr %dims, $size %workers) #2 {
  %others = sub $size %workers, 1
  %usable = icmp ult $size %others, $most_workers
  %most = call $size @most_scratch(ptr %dims, $size %workers)
  %bytes = select i1 %usable, $size %most, $size 0
  ret $size %bytes
}

; Copies between row-major bytes and a strided array, and gives the end of the former.
define internal ptr @copy_axes(
    ptr %logical, ptr %physical, ptr %axis, $size %count, $size %run, i1 zeroext %outward) #2 {
start:
  %innermost = icmp eq $size %count, 0
  br i1 %innermost, label %copy, label %open
copy:
  %to = select i1 %outward, ptr %logical, ptr %physical
  %from = select i1 %outward, ptr %physical, ptr %logical
  call ptr @memcpy(ptr %to, ptr %from, $size %run)
  %end = getelementptr i8, ptr %logical, $size %run
  ret ptr %end
open:
  %pair = load %Pair, ptr %axis
  %extent = extractvalue %Pair %pair, 0
  %stride = extractvalue %Pair %pair, 1
  %inner = getelementptr %Pair, ptr %axis, i32 1
  %fewer = sub $size %count, 1
  br label %each
each:
  %left = phi $size [%extent, %open], [%left.next, %each]
  %dense = phi ptr [%logical, %open], [%dense.next, %each]
  %strided = phi ptr [%physical, %open], [%strided.next, %each]
  %dense.next = call ptr @copy_axes(
      ptr %dense, ptr %strided, ptr %inner, $size %fewer, $size %run, i1 zeroext %outward)
  %strided.next = getelementptr i8, ptr %strided, $size %stride
  %left.next = sub $size %left, 1
  %more = icmp ne $size %left.next, 0
  br i1 %more, label %each, label %done
done:
  ret ptr %dense.next
}

define internal ptr @copy_slot(ptr %context, $size %number, ptr %logical, i1 zeroext %outward) #2 {
start:
  %slot.at = getelementptr %Slot, ptr @slots, $size %number
  %slot = load %Slot, ptr %slot.at
  %offset = extractvalue %Slot %slot, 0
  %run = extractvalue %Slot %slot, 2
  %first = extractvalue %Slot %slot, 3
  %count = extractvalue %Slot %slot, 4
  %empty = icmp eq $size %run, 0
  br i1 %empty, label %skip, label %copy
skip:
  ret ptr %logical
copy:
  %changing = icmp ult $size %number, $saved_count
  %state = load ptr, ptr %context
  %frozen = call ptr @frozen_of(ptr %context)
  %block = select i1 %changing, ptr %state, ptr %frozen
  %physical = getelementptr i8, ptr %block, $size %offset
  %axis = getelementptr %Pair, ptr @axes, $size %first
  %end = call ptr @copy_axes(
      ptr %logical, ptr %physical, ptr %axis, $size %count, $size %run, i1 zeroext %outward)
  ret ptr %end
}

define internal void @copy_state(ptr %context, ptr %file, i1 zeroext %outward) #2 {
start:
  %arrays = getelementptr i8, ptr %file, $size $header_bytes
  br label %each
each:
  %number = phi $size [0, %start], [%number.next, %each]
  %at = phi ptr [%arrays, %start], [%at.next, %each]
  %at.next = call ptr @copy_slot(ptr %context, $size %number, ptr %at, i1 zeroext %outward)
  %number.next = add $size %number, 1
  %more = icmp ult $size %number.next, $saved_count
  br i1 %more, label %each, label %done
done:
  ret void
}

; Whether the bytes in [from, to) agree. It reads nothing past the first that differs.
define internal zeroext i1 @same_bytes(ptr %a, ptr %b, $size %from, $size %to) #2 {
start:
  br label %each
each:
  %index = phi $size [%from, %start], [%index.next, %agreed]
  %a.at = getelementptr i8, ptr %a, $size %index
  %b.at = getelementptr i8, ptr %b, $size %index
  %a.byte = load i8, ptr %a.at
  %b.byte = load i8, ptr %b.at
  %same = icmp eq i8 %a.byte, %b.byte
  br i1 %same, label %agreed, label %done
agreed:
  %index.next = add $size %index, 1
  %more = icmp ult $size %index.next, %to
  br i1 %more, label %each, label %done
done:
  ret i1 %same
}

; The CRC-32 of a file's bytes in [from, bytes), of which there are some.
define internal i32 @checksum(ptr %file, $size %from, $size %bytes) #2 {
start:
  br label %each
each:
  %index = phi $size [%from, %start], [%index.next, %each]
  %crc = phi i32 [-1, %start], [%crc.next, %each]
  %byte.at = getelementptr i8, ptr %file, $size %index
  %byte = load i8, ptr %byte.at
  %low = trunc i32 %crc to i8
  %mixed = xor i8 %low, %byte
  %row = zext i8 %mixed to i32
  %remainder.at = getelementptr i32, ptr $crc_table, i32 %row
  %remainder = load i32, ptr %remainder.at
  %high = lshr i32 %crc, 8
  %crc.next = xor i32 %high, %remainder
  %index.next = add $size %index, 1
  %more = icmp ult $size %index.next, %bytes
  br i1 %more, label %each, label %done
done:
  %sum = xor i32 %crc.next, -1
  ret i32 %sum
}

; Loads an intact file if it has the former layout. The slots that it lacks start as zeros.
define internal zeroext i1 @load_former(ptr %context, ptr %file, $size %bytes) #2 {
start:
  %fits = icmp eq $size %bytes, $former_file_bytes
  br i1 %fits, label %description, label %other
description:
  %is_ours = call zeroext i1 @same_bytes(
      ptr %file, ptr $former_header, $size 16, $size $former_header_bytes)
  br i1 %is_ours, label %clear, label %other
clear:
  %state = load ptr, ptr %context
  call ptr @memset(ptr %state, i32 0, $size $tag_offset)
  %arrays = getelementptr i8, ptr %file, $size $former_header_bytes
  br label %each
each:
  %index = phi $size [0, %clear], [%index.next, %next]
  %at = phi ptr [%arrays, %clear], [%at.next, %next]
  %row.at = getelementptr %Pair, ptr @former, $size %index
  %row = load %Pair, ptr %row.at
  %number = extractvalue %Pair %row, 0
  %skipped = extractvalue %Pair %row, 1
  %kept = icmp sge $size %number, 0
  br i1 %kept, label %copy, label %next
copy:
  %copied = call ptr @copy_slot(ptr %context, $size %number, ptr %at, i1 zeroext false)
  br label %next
next:
  %end = phi ptr [%at, %each], [%copied, %copy]
  %at.next = getelementptr i8, ptr %end, $size %skipped
  %index.next = add $size %index, 1
  %more = icmp ult $size %index.next, $former_count
  br i1 %more, label %each, label %done
done:
  ret i1 true
other:
  ret i1 false
}

define i32 @${name}_check_frozen(ptr %block, $size %bytes) #2 {
start:
  %of_buffer = call i32 @check_buffer(ptr %block, $size %bytes, $size $frozen_bytes, $size 1)
  %unusable = icmp ne i32 %of_buffer, $OK
  %none_frozen = icmp eq $size $frozen_bytes, 0
  %settled = or i1 %unusable, %none_frozen
  br i1 %settled, label %done, label %tagged
tagged:
  %tag = load i64, ptr %block, align 1
  %ours = icmp eq i64 %tag, $tag
  br i1 %ours, label %sum, label %done
sum:
  %found = call i32 @checksum(ptr %block, $size 0, $size $frozen_bytes)
  %intact = icmp eq i32 %found, $frozen_checksum
  %of_sum = select i1 %intact, i32 $OK, i32 $CORRUPT
  br label %done
done:
  %status = phi i32 [%of_buffer, %start], [$OTHER_MODEL, %tagged], [%of_sum, %sum]
  ret i32 %status
}

; Like check_memory, but it reads all of the frozen block.
define internal i32 @check_contents(ptr %context) #2 {
start:
  %of_memory = call i32 @check_memory(ptr %context)
  %bad = icmp ne i32 %of_memory, $OK
  br i1 %bad, label %fail, label %frozen
fail:
  ret i32 %of_memory
frozen:
  %block.at = getelementptr %Context, ptr %context, i32 0, i32 2
  %block = load ptr, ptr %block.at
  %status = call i32 @${name}_check_frozen(ptr %block, $size $frozen_bytes)
  ret i32 %status
}

define i32 @${name}_load(ptr %context, ptr %file, $size %bytes) #2 {
start:
  %of_memory = call i32 @check_contents(ptr %context)
  %memory.good = icmp eq i32 %of_memory, $OK
  br i1 %memory.good, label %pointer, label %done
pointer:
  %given = icmp ne ptr %file, null
  br i1 %given, label %length, label %done
length:
  %long = icmp uge $size %bytes, 24
  br i1 %long, label %magic, label %done
magic:
  %is_state = call zeroext i1 @same_bytes(ptr %file, ptr $header, $size 0, $size 8)
  br i1 %is_state, label %version, label %done
version:
  %is_known = call zeroext i1 @same_bytes(ptr %file, ptr $header, $size 8, $size 12)
  br i1 %is_known, label %sum, label %done
sum:
  %stated.at = getelementptr i8, ptr %file, i32 12
  %stated = load i32, ptr %stated.at, align 1
  %found = call i32 @checksum(ptr %file, $size 16, $size %bytes)
  %intact = icmp eq i32 %stated, %found
  br i1 %intact, label %size, label %done
size:
  %fits = icmp eq $size %bytes, $file_bytes
  br i1 %fits, label %description, label %former
description:
  %is_ours = call zeroext i1 @same_bytes(ptr %file, ptr $header, $size 16, $size $header_bytes)
  br i1 %is_ours, label %copy, label %former
former:
  %was_ours = call zeroext i1 @load_former(ptr %context, ptr %file, $size %bytes)
  br i1 %was_ours, label %loaded, label %done
copy:
  call void @copy_state(ptr %context, ptr %file, i1 zeroext false)
  br label %loaded
loaded:
  %state = load ptr, ptr %context
  %tag.at = getelementptr i8, ptr %state, $size $tag_offset
  store i64 $tag, ptr %tag.at
  br label %done
done:
  %status = phi i32 [%of_memory, %start], [$BAD_ARGUMENT, %pointer], [$CORRUPT, %length],
                    [$CORRUPT, %magic], [$OTHER_VERSION, %version], [$CORRUPT, %sum],
                    [$OTHER_MODEL, %former], [$OK, %loaded]
  ret i32 %status
}

define i32 @${name}_save(ptr %context, ptr %file, $size %bytes) #2 {
start:
  %of_state = call i32 @check_loaded(ptr %context)
  %state.good = icmp eq i32 %of_state, $OK
  br i1 %state.good, label %buffer, label %done
buffer:
  %of_buffer = call i32 @check_buffer(ptr %file, $size %bytes, $size $file_bytes, $size 1)
  %buffer.good = icmp eq i32 %of_buffer, $OK
  br i1 %buffer.good, label %copy, label %done
copy:
  call ptr @memcpy(ptr %file, ptr $header, $size $header_bytes)
  call void @copy_state(ptr %context, ptr %file, i1 zeroext true)
  %sum = call i32 @checksum(ptr %file, $size 16, $size $file_bytes)
  %sum.at = getelementptr i8, ptr %file, i32 12
  store i32 %sum, ptr %sum.at, align 1
  br label %done
done:
  %status = phi i32 [%of_state, %start], [%of_buffer, %buffer], [$OK, %copy]
  ret i32 %status
}

define internal ptr @name_at($size %index) #2 {
  %start.at = getelementptr %Pair, ptr @names, $size %index
  %start = load $size, ptr %start.at
  %text = getelementptr i8, ptr $name_text, $size %start
  ret ptr %text
}

define ptr @${name}_weight_name($size %index) #2 {
start:
  %listed = icmp ult $size %index, $listed_count
  br i1 %listed, label %found, label %none
found:
  %text = call ptr @name_at($size %index)
  ret ptr %text
none:
  ret ptr null
}

; A failure leaves a number in the first word of the scratch memory, which counts from one into its
; own culprits. This makes it count into all. `first` is negative if there are none.
define internal void @blame(ptr %context, i32 %first) #2 {
  %scratch = call ptr @scratch_of(ptr %context)
  %own = load i32, ptr %scratch
  %among_all = add i32 %own, %first
  %nobody = icmp slt i32 %first, 0
  %number = select i1 %nobody, i32 0, i32 %among_all
  store i32 %number, ptr %scratch
  ret void
}

define ptr @${name}_culprit(ptr %context) #2 {
start:
  %null = icmp eq ptr %context, null
  br i1 %null, label %none, label %memory
memory:
  %of_scratch = call i32 @check_scratch(ptr %context, $size 4)
  %usable = icmp eq i32 %of_scratch, $OK
  br i1 %usable, label %read, label %none
read:
  %scratch = call ptr @scratch_of(ptr %context)
  %number = load i32, ptr %scratch
  %index = sub i32 %number, 1
  %listed = icmp ult i32 %index, $culprit_count
  br i1 %listed, label %found, label %none
found:
  %offset.at = getelementptr %Start, ptr @culprits, i32 %index
  %offset = load $size, ptr %offset.at
  %text = getelementptr i8, ptr $name_text, $size %offset
  ret ptr %text
none:
  ret ptr null
}

; The slot of the weight of that name, or -1.
define internal $size @find(ptr %wanted) #2 {
start:
  %null = icmp eq ptr %wanted, null
  br i1 %null, label %none, label %each
each:
  %index = phi $size [0, %start], [%index.next, %other]
  %index.next = add $size %index, 1
  %text = call ptr @name_at($size %index)
  %text.end = call ptr @name_at($size %index.next)
  %from = ptrtoint ptr %text to $size
  %to = ptrtoint ptr %text.end to $size
  %length = sub $size %to, %from
  %same = call zeroext i1 @same_bytes(ptr %wanted, ptr %text, $size 0, $size %length)
  br i1 %same, label %found, label %other
other:
  %more = icmp ult $size %index.next, $name_count
  br i1 %more, label %each, label %none
found:
  %number.at = getelementptr %Pair, ptr @names, $size %index, i32 1
  %number = load $size, ptr %number.at
  ret $size %number
none:
  ret $size -1
}

define internal $size @bytes_of($size %number) #2 {
start:
  %missing = icmp slt $size %number, 0
  br i1 %missing, label %none, label %found
found:
  %bytes.at = getelementptr %Slot, ptr @slots, $size %number, i32 1
  %bytes = load $size, ptr %bytes.at
  ret $size %bytes
none:
  ret $size 0
}

define $size @${name}_weight_bytes(ptr %wanted) #2 {
  %number = call $size @find(ptr %wanted)
  %bytes = call $size @bytes_of($size %number)
  ret $size %bytes
}

define internal i32 @move_weight(
    ptr %context, ptr %wanted, ptr %values, $size %bytes, i1 zeroext %outward) #2 {
start:
  %of_state = call i32 @check_loaded(ptr %context)
  %state.good = icmp eq i32 %of_state, $OK
  br i1 %state.good, label %search, label %done
search:
  %number = call $size @find(ptr %wanted)
  %found = icmp sge $size %number, 0
  br i1 %found, label %access, label %done
access:
  %changing = icmp ult $size %number, $saved_count
  %allowed = or i1 %changing, %outward
  br i1 %allowed, label %buffer, label %done
buffer:
  %needed = call $size @bytes_of($size %number)
  %of_buffer = call i32 @check_buffer(ptr %values, $size %bytes, $size %needed, $size 1)
  %buffer.good = icmp eq i32 %of_buffer, $OK
  br i1 %buffer.good, label %surplus, label %done
surplus:
  %exact = icmp eq $size %bytes, %needed
  %fits = or i1 %exact, %outward
  br i1 %fits, label %copy, label %done
copy:
  call ptr @copy_slot(ptr %context, $size %number, ptr %values, i1 zeroext %outward)
  br label %done
done:
  %status = phi i32 [%of_state, %start], [$NO_SUCH_WEIGHT, %search], [$READ_ONLY, %access],
                    [%of_buffer, %buffer], [$BAD_SIZE, %surplus], [$OK, %copy]
  ret i32 %status
}

define i32 @${name}_get_weight(ptr %context, ptr %wanted, ptr %values, $size %bytes) #2 {
  %status = call i32 @move_weight(
      ptr %context, ptr %wanted, ptr %values, $size %bytes, i1 zeroext true)
  ret i32 %status
}

define i32 @${name}_set_weight(ptr %context, ptr %wanted, ptr %values, $size %bytes) #2 {
  %status = call i32 @move_weight(
      ptr %context, ptr %wanted, ptr %values, $size %bytes, i1 zeroext false)
  ret i32 %status
}

define internal i32 @move_lr(ptr %context, ptr %lr, i1 zeroext %usable, i1 zeroext %outward) #2 {
start:
  %of_state = call i32 @check_loaded(ptr %context)
  %state.good = icmp eq i32 %of_state, $OK
  br i1 %state.good, label %argument, label %done
argument:
  br i1 %usable, label %copy, label %done
copy:
  call ptr @copy_slot(ptr %context, $size $lr_slot, ptr %lr, i1 zeroext %outward)
  br label %done
done:
  %status = phi i32 [%of_state, %start], [$BAD_ARGUMENT, %argument], [$OK, %copy]
  ret i32 %status
}

define i32 @${name}_get_lr(ptr %context, ptr %lr) #2 {
  %usable = icmp ne ptr %lr, null
  %status = call i32 @move_lr(ptr %context, ptr %lr, i1 zeroext %usable, i1 zeroext true)
  ret i32 %status
}

define i32 @${name}_set_lr(ptr %context, double %lr) #2 {
  %lr.at = alloca double
  store double %lr, ptr %lr.at
  %nonnegative = fcmp oge double %lr, 0.0
  %finite = fcmp olt double %lr, 0x7FF0000000000000
  %usable = and i1 %nonnegative, %finite
  %status = call i32 @move_lr(ptr %context, ptr %lr.at, i1 zeroext %usable, i1 zeroext false)
  ret i32 %status
}
