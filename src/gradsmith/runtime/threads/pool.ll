; The thread pool. A job's tiles are dealt out in even runs, one for each worker, so that a worker
; meets the same rows in one kernel after another; whoever finishes early takes from the others.
; The caller can finish a job alone, so a sleeping or descheduled worker delays nobody.
;
; pool.py fills in the offsets of the pool's fields, which codegen/abi.py explains.

target triple = "$triple"

define internal void @lock(ptr %pool) {
  %function.at = getelementptr i8, ptr %pool, i64 $lock
  %function = load ptr, ptr %function.at
  %mutex = getelementptr i8, ptr %pool, i64 $mutex
  call i32 %function(ptr %mutex)
  ret void
}

define internal void @unlock(ptr %pool) {
  %function.at = getelementptr i8, ptr %pool, i64 $unlock
  %function = load ptr, ptr %function.at
  %mutex = getelementptr i8, ptr %pool, i64 $mutex
  call i32 %function(ptr %mutex)
  ret void
}

define internal void @wait(ptr %pool) {
  %function.at = getelementptr i8, ptr %pool, i64 $wait
  %function = load ptr, ptr %function.at
  %condition = getelementptr i8, ptr %pool, i64 $condition
  %mutex = getelementptr i8, ptr %pool, i64 $mutex
  call i32 %function(ptr %condition, ptr %mutex, i32 -1, i32 0) ; for ever
  ret void
}

define internal void @broadcast(ptr %pool) {
  %function.at = getelementptr i8, ptr %pool, i64 $broadcast
  %function = load ptr, ptr %function.at
  %condition = getelementptr i8, ptr %pool, i64 $condition
  call i32 %function(ptr %condition)
  ret void
}

define internal void @yield(ptr %pool) {
  %function.at = getelementptr i8, ptr %pool, i64 $yield
  %function = load ptr, ptr %function.at
  call i32 %function()
  ret void
}

; One turn of a spin. Now and then it offers the core, in case threads outnumber cores.
define internal void @relax(ptr %pool, i64 %turn) {
  %phase = and i64 %turn, $yield_mask
  %offer = icmp eq i64 %phase, $yield_mask
  br i1 %offer, label %yield, label %pause
yield:
  call void @yield(ptr %pool)
  ret void
pause:
  $pause
  ret void
}

define internal ptr @run_of(ptr %pool, i64 %worker) {
  %runs = getelementptr i8, ptr %pool, i64 $runs
  %run = getelementptr [$run x i8], ptr %runs, i64 %worker
  ret ptr %run
}

define internal void @drain(ptr %pool, i64 %worker) {
start:
  %task.at = getelementptr i8, ptr %pool, i64 $task
  %context.at = getelementptr i8, ptr %pool, i64 $job
  %workers.at = getelementptr i8, ptr %pool, i64 $workers
  %task = load ptr, ptr %task.at
  %context = load ptr, ptr %context.at
  %workers = load i64, ptr %workers.at
  br label %choose
choose:
  %tried = phi i64 [0, %start], [%tried.next, %exhausted]
  %ahead = add i64 %worker, %tried
  %owner = urem i64 %ahead, %workers
  %run = call ptr @run_of(ptr %pool, i64 %owner)
  %end.at = getelementptr i8, ptr %run, i64 8
  %end = load i64, ptr %end.at
  br label %take
take:
  %tile = atomicrmw add ptr %run, i64 1 monotonic
  %real = icmp slt i64 %tile, %end
  br i1 %real, label %work, label %exhausted
work:
  call void %task(ptr %context, i64 %tile, i64 %worker)
  br label %take
exhausted:
  %tried.next = add i64 %tried, 1
  %more = icmp slt i64 %tried.next, %workers
  br i1 %more, label %choose, label %done
done:
  ret void
}

define void @wake(ptr %pool) {
  call void @lock(ptr %pool)
  call void @broadcast(ptr %pool)
  call void @unlock(ptr %pool)
  ret void
}

define void @parallel_for(ptr %pool, ptr %task, ptr %context, i64 %tiles) {
start:
  %busy = getelementptr i8, ptr %pool, i64 $busy
  %taken = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %own, label %inline
inline:
  %tile = phi i64 [0, %start], [%tile.next, %inline]
  call void %task(ptr %context, i64 %tile, i64 0)
  %tile.next = add i64 %tile, 1
  %left = icmp slt i64 %tile.next, %tiles
  br i1 %left, label %inline, label %done
own:
  %task.at = getelementptr i8, ptr %pool, i64 $task
  %context.at = getelementptr i8, ptr %pool, i64 $job
  %workers.at = getelementptr i8, ptr %pool, i64 $workers
  store ptr %task, ptr %task.at
  store ptr %context, ptr %context.at
  %workers = load i64, ptr %workers.at
  %spare = sub i64 %workers, 1
  br label %deal
deal:
  %worker = phi i64 [0, %own], [%worker.next, %deal]
  %first = phi i64 [0, %own], [%end, %deal]
  %worker.next = add i64 %worker, 1
  %scaled = mul i64 %tiles, %worker.next
  %rounded = add i64 %scaled, %spare
  %end = udiv i64 %rounded, %workers
  %run = call ptr @run_of(ptr %pool, i64 %worker)
  %end.at = getelementptr i8, ptr %run, i64 8
  store i64 %first, ptr %run
  store i64 %end, ptr %end.at
  %undealt = icmp slt i64 %worker.next, %workers
  br i1 %undealt, label %deal, label %open
open:
  atomicrmw add ptr %pool, i64 6442450944 seq_cst ; the next job, open
  %sleepers.at = getelementptr i8, ptr %pool, i64 $sleepers
  %sleepers = load atomic i64, ptr %sleepers.at seq_cst, align 8
  %asleep = icmp ne i64 %sleepers, 0
  br i1 %asleep, label %rouse, label %work
rouse:
  call void @wake(ptr %pool)
  br label %work
work:
  call void @drain(ptr %pool, i64 0)
  atomicrmw sub ptr %pool, i64 2147483648 seq_cst ; closed
  br label %wait
wait:
  %turn = phi i64 [0, %work], [%turn.next, %linger]
  %state = load atomic i64, ptr %pool acquire, align 8
  %inside = trunc i64 %state to i32
  %empty = icmp eq i32 %inside, 0
  br i1 %empty, label %release, label %linger
linger:
  call void @relax(ptr %pool, i64 %turn)
  %turn.next = add i64 %turn, 1
  br label %wait
release:
  store atomic i64 0, ptr %busy release, align 8
  br label %done
done:
  ret void
}

define ptr @worker(ptr %pool) {
start:
  %quit.at = getelementptr i8, ptr %pool, i64 $quit
  %sleepers.at = getelementptr i8, ptr %pool, i64 $sleepers
  %started.at = getelementptr i8, ptr %pool, i64 $started
  %earlier = atomicrmw add ptr %started.at, i64 1 monotonic
  %me = add i64 %earlier, 1
  br label %look
look:
  %seen = phi i64 [0, %start], [%seen, %spin], [%seen, %enter], [%job, %new], [%job, %work], [%seen, %rise]
  %turn = phi i64 [0, %start], [%turn.next, %spin], [0, %enter], [0, %new], [0, %work], [0, %rise]
  %state = load atomic i64, ptr %pool acquire, align 8
  %job = lshr i64 %state, 32
  %same = icmp eq i64 %job, %seen
  br i1 %same, label %spin, label %new
new:
  %bit = and i64 %state, 2147483648
  %open = icmp ne i64 %bit, 0
  br i1 %open, label %enter, label %look
enter:
  %entered = add i64 %state, 1
  %exchange = cmpxchg ptr %pool, i64 %state, i64 %entered acquire monotonic
  %inside = extractvalue { i64, i1 } %exchange, 1
  br i1 %inside, label %work, label %look
work:
  call void @drain(ptr %pool, i64 %me)
  atomicrmw sub ptr %pool, i64 1 release
  br label %look
spin:
  call void @relax(ptr %pool, i64 %turn)
  %turn.next = add i64 %turn, 1
  %patient = icmp slt i64 %turn.next, $spins
  br i1 %patient, label %look, label %lie_down
lie_down:
  call void @lock(ptr %pool)
  atomicrmw add ptr %sleepers.at, i64 1 seq_cst
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %latest.job = lshr i64 %latest, 32
  %idle = icmp eq i64 %latest.job, %seen
  %quit = load atomic i64, ptr %quit.at seq_cst, align 8
  %stay = icmp eq i64 %quit, 0
  %sleepy = and i1 %idle, %stay
  br i1 %sleepy, label %sleep, label %rise
sleep:
  call void @wait(ptr %pool)
  br label %rise
rise:
  atomicrmw sub ptr %sleepers.at, i64 1 seq_cst
  call void @unlock(ptr %pool)
  br i1 %stay, label %look, label %done
done:
  ret ptr null
}
