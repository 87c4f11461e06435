; Calls a program's kernels. driver.py writes the tables that are read here.
;
; Thread 0 leads: it runs each pass with one shard itself, and offers the others to the team. Any
; thread may claim any shard, so the leader never waits for one that is asleep or has no core.

; An entry of a list: its kernel and its number of operands, and then those.
%Entry = type { ptr, i64 }
; Its address is bases[base] + offset + counters[counter] * step; see COUNTERS in driver.py.
%Operand = type { i64, i64, i64, i64 }
; Each list is given by its start and its end: the opening, the body, and the last tile's body.
%Pass = type { i64, i64, [3 x [2 x ptr]] }
; The bases, the passes and their number, the repeats, by how much each base moves on from one to
; the next, the number of bases, the threads, and GOMP_parallel, omp_get_thread_num and sched_yield.
%Job = type { ptr, ptr, i64, i64, ptr, i64, i64, ptr, ptr, ptr }
; A cache line for each of: the job, the offer, the shards done, the fault, and each shard's claim.
; An offer is a serial number and then, in 32 bits, its pass. It is -1 when all is done.
%Line = type [16 x i64]
%Team = type { %Line, %Line, %Line, %Line, [64 x %Line] }

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

define internal i64 @word(ptr %table, i64 %index) {
  %at = getelementptr i64, ptr %table, i64 %index
  %value = load i64, ptr %at
  ret i64 %value
}

define internal i1 @run_list(ptr %bases, ptr %list, ptr %counters) {
entry:
  %addresses = alloca [40 x i64]
  %first = load ptr, ptr %list
  %end.at = getelementptr ptr, ptr %list, i64 1
  %end = load ptr, ptr %end.at
  br label %next
next:
  %this = phi ptr [%first, %entry], [%operand.after, %call]
  %over = icmp eq ptr %this, %end
  br i1 %over, label %fine, label %open
open:
  %count.at = getelementptr %Entry, ptr %this, i64 0, i32 1
  %count = load i64, ptr %count.at
  %operands = getelementptr %Entry, ptr %this, i64 1
  br label %locate
locate:
  %i = phi i64 [0, %open], [%i.after, %locate]
  %operand = phi ptr [%operands, %open], [%operand.after, %locate]
  %fields = load %Operand, ptr %operand
  %base = extractvalue %Operand %fields, 0
  %offset = extractvalue %Operand %fields, 1
  %counter = extractvalue %Operand %fields, 2
  %step = extractvalue %Operand %fields, 3
  %start.at = getelementptr i64, ptr %bases, i64 %base
  %start = load i64, ptr %start.at
  %steps.at = getelementptr i64, ptr %counters, i64 %counter
  %steps = load i64, ptr %steps.at
  %distance = mul i64 %steps, %step
  %origin = add i64 %start, %offset
  %address = add i64 %origin, %distance
  %address.at = getelementptr i64, ptr %addresses, i64 %i
  store i64 %address, ptr %address.at
  %operand.after = getelementptr %Operand, ptr %operand, i64 1
  %i.after = add i64 %i, 1
  %located = icmp eq i64 %i.after, %count
  br i1 %located, label %call, label %locate
call:
  %kernel = load ptr, ptr %this
  %result = call i32 %kernel(ptr %addresses)
  %succeeded = icmp eq i32 %result, 0
  br i1 %succeeded, label %next, label %fault
fine:
  ret i1 true
fault:
  ret i1 false
}

define internal void @run_shard(ptr %team, ptr %pass, i64 %shard, i64 %thread) {
entry:
  %counters = alloca [3 x i64]
  %shard.at = getelementptr i64, ptr %counters, i64 1
  store i64 %shard, ptr %shard.at
  %thread.at = getelementptr i64, ptr %counters, i64 2
  store i64 %thread, ptr %thread.at
  %job = load ptr, ptr %team
  %bases = load ptr, ptr %job
  %tiles = call i64 @word(ptr %pass, i64 0)
  %shards = call i64 @word(ptr %pass, i64 1)
  %low = mul i64 %tiles, %shard
  %first = udiv i64 %low, %shards
  %high = add i64 %low, %tiles
  %end = udiv i64 %high, %shards
  store i64 %first, ptr %counters
  %opening = getelementptr %Pass, ptr %pass, i64 0, i32 2, i64 0
  call i1 @run_list(ptr %bases, ptr %opening, ptr %counters)
  br label %run
run:
  %tile = phi i64 [%first, %entry], [%tile.after, %next]
  store i64 %tile, ptr %counters
  %tile.after = add i64 %tile, 1
  %is_last = icmp eq i64 %tile.after, %tiles
  %which = select i1 %is_last, i64 2, i64 1
  %list = getelementptr %Pass, ptr %pass, i64 0, i32 2, i64 %which
  %succeeded = call i1 @run_list(ptr %bases, ptr %list, ptr %counters)
  br i1 %succeeded, label %next, label %fault
next:
  %over = icmp eq i64 %tile.after, %end
  br i1 %over, label %done, label %run
fault:
  %fault.at = getelementptr %Team, ptr %team, i64 0, i32 3
  store atomic i64 1, ptr %fault.at monotonic, align 8
  br label %done
done:
  ret void
}

; Runs the shards that nobody has claimed, from this thread's own on. A thread that comes late
; finds every claim at least as high as its offer.
define internal void @take_shards(ptr %team, i64 %offer, i64 %thread) {
entry:
  %job = load ptr, ptr %team
  %passes.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %passes = load ptr, ptr %passes.at
  %index = and i64 %offer, 4294967295
  %pass = getelementptr %Pass, ptr %passes, i64 %index
  %shards = call i64 @word(ptr %pass, i64 1)
  %threads = call i64 @word(ptr %job, i64 6)
  %scaled = mul i64 %thread, %shards
  %own = udiv i64 %scaled, %threads
  br label %look
look:
  %tried = phi i64 [0, %entry], [%tried.after, %next]
  %taken = phi i64 [0, %entry], [%taken.after, %next]
  %ahead = add i64 %own, %tried
  %shard = urem i64 %ahead, %shards
  %claim = getelementptr %Team, ptr %team, i64 0, i32 4, i64 %shard
  %before = atomicrmw max ptr %claim, i64 %offer monotonic
  %won = icmp slt i64 %before, %offer
  br i1 %won, label %run, label %next
run:
  call void @run_shard(ptr %team, ptr %pass, i64 %shard, i64 %thread)
  br label %next
next:
  %gain = zext i1 %won to i64
  %taken.after = add i64 %taken, %gain
  %tried.after = add i64 %tried, 1
  %over = icmp eq i64 %tried.after, %shards
  br i1 %over, label %report, label %look
report:
  %done = getelementptr %Team, ptr %team, i64 0, i32 2
  atomicrmw add ptr %done, i64 %taken.after release
  ret void
}

; The value at %place, once it is no longer %old. A long wait gives the core to others.
define internal i64 @changed(ptr %team, ptr %place, i64 %old) {
entry:
  br label %look
look:
  %looks = phi i64 [0, %entry], [%looks.after, %wait], [0, %rest]
  %value = load atomic i64, ptr %place acquire, align 8
  %same = icmp eq i64 %value, %old
  br i1 %same, label %wait, label %found
wait:
  call void @relax()
  %looks.after = add i64 %looks, 1
  %tired = icmp eq i64 %looks.after, 2048
  br i1 %tired, label %rest, label %look
rest:
  %job = load ptr, ptr %team
  %yield.at = getelementptr %Job, ptr %job, i64 0, i32 9
  %yield = load ptr, ptr %yield.at
  call i32 %yield()
  br label %look
found:
  ret i64 %value
}

define internal void @run_pass(ptr %team, i64 %index, i64 %serial) {
entry:
  %job = load ptr, ptr %team
  %passes.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %passes = load ptr, ptr %passes.at
  %pass = getelementptr %Pass, ptr %passes, i64 %index
  %shards = call i64 @word(ptr %pass, i64 1)
  %single = icmp eq i64 %shards, 1
  br i1 %single, label %alone, label %share
alone:
  call void @run_shard(ptr %team, ptr %pass, i64 0, i64 0)
  ret void
share:
  %offer.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %done.at = getelementptr %Team, ptr %team, i64 0, i32 2
  store atomic i64 0, ptr %done.at monotonic, align 8
  %high = shl i64 %serial, 32
  %offer = or i64 %high, %index
  store atomic i64 %offer, ptr %offer.at release, align 8
  call void @take_shards(ptr %team, i64 %offer, i64 0)
  br label %wait
wait:
  %seen = phi i64 [0, %share], [%done, %wait]
  %done = call i64 @changed(ptr %team, ptr %done.at, i64 %seen)
  %all = icmp eq i64 %done, %shards
  br i1 %all, label %finished, label %wait
finished:
  ret void
}

define internal void @lead(ptr %team) {
entry:
  %job = load ptr, ptr %team
  %bases = load ptr, ptr %job
  %passes = call i64 @word(ptr %job, i64 2)
  %repeats = call i64 @word(ptr %job, i64 3)
  %advances.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %advances = load ptr, ptr %advances.at
  %count = call i64 @word(ptr %job, i64 5)
  %total = mul i64 %passes, %repeats
  %fault.at = getelementptr %Team, ptr %team, i64 0, i32 3
  br label %run
run:
  %serial = phi i64 [1, %entry], [%serial.after, %next], [%serial.after, %advance]
  %index = phi i64 [0, %entry], [%index.after, %next], [0, %advance]
  call void @run_pass(ptr %team, i64 %index, i64 %serial)
  %fault = load atomic i64, ptr %fault.at monotonic, align 8
  %failed = icmp ne i64 %fault, 0
  %over = icmp eq i64 %serial, %total
  %stop = or i1 %failed, %over
  br i1 %stop, label %dismiss, label %next
next:
  %serial.after = add i64 %serial, 1
  %index.after = add i64 %index, 1
  %again = icmp eq i64 %index.after, %passes
  br i1 %again, label %advance, label %run
advance:
  %i = phi i64 [0, %next], [%i.after, %advance]
  %base.at = getelementptr i64, ptr %bases, i64 %i
  %base = load i64, ptr %base.at
  %by = call i64 @word(ptr %advances, i64 %i)
  %base.after = add i64 %base, %by
  store i64 %base.after, ptr %base.at
  %i.after = add i64 %i, 1
  %moved = icmp eq i64 %i.after, %count
  br i1 %moved, label %run, label %advance
dismiss:
  %offer.at = getelementptr %Team, ptr %team, i64 0, i32 1
  store atomic i64 -1, ptr %offer.at release, align 8
  ret void
}

define internal void @join(ptr %team) {
entry:
  %job = load ptr, ptr %team
  %number.at = getelementptr %Job, ptr %job, i64 0, i32 8
  %number = load ptr, ptr %number.at
  %narrow = call i32 %number()
  %thread = zext i32 %narrow to i64
  %offer.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %leads = icmp eq i64 %thread, 0
  br i1 %leads, label %leader, label %wait
leader:
  call void @lead(ptr %team)
  ret void
wait:
  %seen = phi i64 [0, %entry], [%offer, %help]
  %offer = call i64 @changed(ptr %team, ptr %offer.at, i64 %seen)
  %dismissed = icmp eq i64 %offer, -1
  br i1 %dismissed, label %leave, label %help
help:
  call void @take_shards(ptr %team, i64 %offer, i64 %thread)
  br label %wait
leave:
  ret void
}

; 1 if an index was out of range.
define i64 @replay(ptr %job) {
entry:
  %team = alloca %Team, align 128
  call void @llvm.memset.p0.i64(ptr %team, i8 0, i64 8704, i1 false)
  store ptr %job, ptr %team
  %threads = call i64 @word(ptr %job, i64 6)
  %single = icmp eq i64 %threads, 1
  br i1 %single, label %alone, label %together
alone:
  call void @lead(ptr %team)
  br label %done
together:
  %parallel.at = getelementptr %Job, ptr %job, i64 0, i32 7
  %parallel = load ptr, ptr %parallel.at
  %narrow = trunc i64 %threads to i32
  call void %parallel(ptr @join, ptr %team, i32 %narrow, i32 0)
  br label %done
done:
  %fault.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %fault = load i64, ptr %fault.at
  ret i64 %fault
}
