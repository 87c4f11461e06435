; The routines of tape.py. Each that a tape calls takes seven words and the number of the step. It
; returns 0 to go on, -1 to end the step, and more than 0 to hand over to Python.

%Call = type { ptr, [7 x i64] }
; Target, source, rows, bytes of a row, how far the target moves with a row and with a step, and
; how far the source moves with a step.
%Copy = type { ptr, ptr, i64, i64, i64, i64, i64 }
; Start states: those used so far, all, the scalars of one, and how many of those to paste.
%Pool = type { i64, i64, i64, i64 }

; Calls that threads share: the calls, their number, the step, omp_get_thread_num, the largest
; result, and whether each is claimed.
%Team = type { ptr, i64, i64, ptr, i32, [64 x i8] }

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare float @llvm.maxnum.f32(float, float)

define internal i32 @make(ptr %call, i64 %step) {
  %fields = load %Call, ptr %call
  %function = extractvalue %Call %fields, 0
  %a = extractvalue %Call %fields, 1, 0
  %b = extractvalue %Call %fields, 1, 1
  %c = extractvalue %Call %fields, 1, 2
  %d = extractvalue %Call %fields, 1, 3
  %e = extractvalue %Call %fields, 1, 4
  %f = extractvalue %Call %fields, 1, 5
  %g = extractvalue %Call %fields, 1, 6
  %code = call i32 %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e, i64 %f, i64 %g, i64 %step)
  ret i32 %code
}

; Goes on from %position, a step and a call, and leaves there the call that handed over.
define i32 @play(ptr %calls, i64 %count, ptr %position, i64 %steps) {
entry:
  %index.at = getelementptr i64, ptr %position, i64 1
  br label %look
look:
  %step = load i64, ptr %position
  %index = load i64, ptr %index.at
  %is_over = icmp sge i64 %step, %steps
  br i1 %is_over, label %over, label %open
open:
  %is_last = icmp sge i64 %index, %count
  br i1 %is_last, label %next_step, label %fetch
fetch:
  %this = getelementptr %Call, ptr %calls, i64 %index
  %function = load ptr, ptr %this
  %is_python = icmp eq ptr %function, null
  br i1 %is_python, label %hand_over, label %call
call:
  %code = call i32 @make(ptr %this, i64 %step)
  switch i32 %code, label %hand_over [i32 0, label %next_call i32 -1, label %next_step]
next_call:
  %index.after = add i64 %index, 1
  store i64 %index.after, ptr %index.at
  br label %look
next_step:
  %step.after = add i64 %step, 1
  store i64 %step.after, ptr %position
  store i64 0, ptr %index.at
  br label %look
hand_over:
  %reason = phi i32 [1, %fetch], [%code, %call]
  ret i32 %reason
over:
  ret i32 0
}

; A thread makes its own call, and then any that nobody has claimed: OpenMP may give fewer threads.
define internal void @take_calls(ptr %team) {
entry:
  %calls = load ptr, ptr %team
  %count.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %count = load i64, ptr %count.at
  %step.at = getelementptr %Team, ptr %team, i64 0, i32 2
  %step = load i64, ptr %step.at
  %number.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %number = load ptr, ptr %number.at
  %narrow = call i32 %number()
  %own = zext i32 %narrow to i64
  br label %look
look:
  %tried = phi i64 [0, %entry], [%tried.after, %next]
  %ahead = add i64 %own, %tried
  %index = urem i64 %ahead, %count
  %claim = getelementptr %Team, ptr %team, i64 0, i32 5, i64 %index
  %before = atomicrmw xchg ptr %claim, i8 1 monotonic
  %won = icmp eq i8 %before, 0
  br i1 %won, label %call, label %next
call:
  %this = getelementptr %Call, ptr %calls, i64 %index
  %code = call i32 @make(ptr %this, i64 %step)
  %largest = getelementptr %Team, ptr %team, i64 0, i32 4
  atomicrmw max ptr %largest, i32 %code monotonic
  br label %next
next:
  %tried.after = add i64 %tried, 1
  %is_over = icmp eq i64 %tried.after, %count
  br i1 %is_over, label %over, label %look
over:
  ret void
}

; Makes up to 64 calls side by side, and returns their largest result.
define i32 @together(ptr %calls, i64 %count, ptr %parallel, ptr %number, i64 %threads, i64 %f, i64 %g, i64 %step) {
  %team = alloca %Team, align 64
  %with.calls = insertvalue %Team zeroinitializer, ptr %calls, 0
  %with.count = insertvalue %Team %with.calls, i64 %count, 1
  %with.step = insertvalue %Team %with.count, i64 %step, 2
  %fields = insertvalue %Team %with.step, ptr %number, 3
  store %Team %fields, ptr %team
  %narrow = trunc i64 %threads to i32
  call void %parallel(ptr @take_calls, ptr %team, i32 %narrow, i32 0)
  %largest = getelementptr %Team, ptr %team, i64 0, i32 4
  %code = load i32, ptr %largest
  ret i32 %code
}

; Raises each float of %target to that of %source.
define i32 @keep_larger(ptr %target, ptr %source, i64 %count) {
entry:
  br label %look
look:
  %index = phi i64 [0, %entry], [%index.after, %move]
  %is_over = icmp eq i64 %index, %count
  br i1 %is_over, label %over, label %move
move:
  %to = getelementptr float, ptr %target, i64 %index
  %from = getelementptr float, ptr %source, i64 %index
  %old = load float, ptr %to
  %new = load float, ptr %from
  %larger = call float @llvm.maxnum.f32(float %old, float %new)
  store float %larger, ptr %to
  %index.after = add i64 %index, 1
  br label %look
over:
  ret i32 0
}

define i32 @copy(ptr %copies, i64 %count, i64 %c, i64 %d, i64 %e, i64 %f, i64 %g, i64 %step) {
entry:
  br label %look
look:
  %index = phi i64 [0, %entry], [%index.after, %next]
  %is_over = icmp eq i64 %index, %count
  br i1 %is_over, label %over, label %open
open:
  %this = getelementptr %Copy, ptr %copies, i64 %index
  %fields = load %Copy, ptr %this
  %origin = extractvalue %Copy %fields, 0
  %first = extractvalue %Copy %fields, 1
  %rows = extractvalue %Copy %fields, 2
  %bytes = extractvalue %Copy %fields, 3
  %by_row = extractvalue %Copy %fields, 4
  %by_step = extractvalue %Copy %fields, 5
  %offset = mul i64 %by_step, %step
  %target = getelementptr i8, ptr %origin, i64 %offset
  %further = extractvalue %Copy %fields, 6
  %skipped = mul i64 %further, %step
  %source = getelementptr i8, ptr %first, i64 %skipped
  %lead = mul i64 %by_row, 16
  br label %row
row:
  %number = phi i64 [0, %open], [%number.after, %copied]
  %to = phi ptr [%target, %open], [%to.after, %copied]
  %from = phi ptr [%source, %open], [%from.after, %copied]
  ; A batch's rows lie too far apart for the processor to foresee them.
  %soon = getelementptr i8, ptr %to, i64 %lead
  call void @llvm.prefetch.p0(ptr %soon, i32 1, i32 3, i32 1)
  %soon.end = getelementptr i8, ptr %soon, i64 %bytes
  call void @llvm.prefetch.p0(ptr %soon.end, i32 1, i32 3, i32 1)
  switch i64 %bytes, label %many [i64 1, label %one i64 4, label %four i64 8, label %eight]
one:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 1, i1 false)
  br label %copied
four:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 4, i1 false)
  br label %copied
eight:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 8, i1 false)
  br label %copied
many:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %copied
copied:
  %to.after = getelementptr i8, ptr %to, i64 %by_row
  %from.after = getelementptr i8, ptr %from, i64 %bytes
  %number.after = add i64 %number, 1
  %has_more = icmp slt i64 %number.after, %rows
  br i1 %has_more, label %row, label %next
next:
  %index.after = add i64 %index, 1
  br label %look
over:
  ret i32 0
}

; Hands over if one of the floats is 1.
define i32 @find_one(ptr %numbers, i64 %count) {
entry:
  br label %look
look:
  %index = phi i64 [0, %entry], [%index.after, %test]
  %is_over = icmp eq i64 %index, %count
  br i1 %is_over, label %none, label %test
test:
  %at = getelementptr float, ptr %numbers, i64 %index
  %number = load float, ptr %at
  %index.after = add i64 %index, 1
  %is_one = fcmp oeq float %number, 1.0
  br i1 %is_one, label %found, label %look
found:
  ret i32 1
none:
  ret i32 0
}

define internal i64 @count_flags(ptr %flags, i64 %count) {
entry:
  br label %add
add:
  %index = phi i64 [0, %entry], [%index.after, %add]
  %sum = phi i64 [0, %entry], [%sum.after, %add]
  %at = getelementptr i8, ptr %flags, i64 %index
  %flag = load i8, ptr %at
  %wide = zext i8 %flag to i64
  %sum.after = add i64 %sum, %wide
  %index.after = add i64 %index, 1
  %has_more = icmp slt i64 %index.after, %count
  br i1 %has_more, label %add, label %over
over:
  ret i64 %sum.after
}

; Ends the step unless a flag is set and the step comes before %limit.
define i32 @require_flag(ptr %flags, i64 %count, i64 %limit, i64 %d, i64 %e, i64 %f, i64 %g, i64 %step) {
  %set = call i64 @count_flags(ptr %flags, i64 %count)
  %has_one = icmp ne i64 %set, 0
  %is_early = icmp slt i64 %step, %limit
  %goes_on = and i1 %has_one, %is_early
  %code = select i1 %goes_on, i32 0, i32 -1
  ret i32 %code
}

; Gives each env that is done the pool's next start state, as its column of %rows. Hands over,
; with nothing changed, if all are done or the pool has too few.
define i32 @paste(ptr %done, i64 %count, ptr %pool, ptr %states, ptr %rows, i64 %stride) {
entry:
  %fields = load %Pool, ptr %pool
  %used = extractvalue %Pool %fields, 0
  %size = extractvalue %Pool %fields, 1
  %width = extractvalue %Pool %fields, 2
  %height = extractvalue %Pool %fields, 3
  %wanted = call i64 @count_flags(ptr %done, i64 %count)
  %used.after = add i64 %used, %wanted
  %is_all = icmp eq i64 %wanted, %count
  %is_short = icmp sgt i64 %used.after, %size
  %cannot = or i1 %is_all, %is_short
  br i1 %cannot, label %hand_over, label %env
env:
  %column = phi i64 [0, %entry], [%column.after, %next]
  %taken = phi i64 [%used, %entry], [%taken.after, %next]
  %flag.at = getelementptr i8, ptr %done, i64 %column
  %flag = load i8, ptr %flag.at
  %takes = zext i8 %flag to i64
  %first = mul i64 %taken, %width
  %scalars = mul i64 %takes, %height
  br label %look
look:
  %row = phi i64 [0, %env], [%row.after, %move]
  %is_pasted = icmp eq i64 %row, %scalars
  br i1 %is_pasted, label %next, label %move
move:
  %source = add i64 %first, %row
  %from = getelementptr float, ptr %states, i64 %source
  %value = load float, ptr %from
  %start = mul i64 %row, %stride
  %target = add i64 %start, %column
  %to = getelementptr float, ptr %rows, i64 %target
  store float %value, ptr %to
  %row.after = add i64 %row, 1
  br label %look
next:
  %taken.after = add i64 %taken, %takes
  %column.after = add i64 %column, 1
  %has_more = icmp slt i64 %column.after, %count
  br i1 %has_more, label %env, label %over
over:
  store i64 %used.after, ptr %pool
  ret i32 0
hand_over:
  ret i32 1
}
