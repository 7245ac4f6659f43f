; Runs a range of a program's steps. Every thread of a call enters this function.
;
; Each step is cut into pieces, and each thread owns an equal run of them, so that it tends to read
; what it wrote in the step before. A thread that has finished its own takes the others', so one
; that starts late or loses its core holds up one piece at most. Then it waits for the step's end.
;
; %segments is indexed by runtime.program.Segment, and %steps holds rows of runtime.program.Step.
; %counters starts as zeros: a row for each thread, of the pieces claimed from it in each step,
; and then a row of the pieces finished.

%Step = type { i64, i64, i64, i64 }  ; kernel offset, arguments offset, units, most pieces

define void @run(ptr %segments, ptr %steps, i64 %step_count, ptr %scratch,
                 i64 %me, i64 %threads, ptr %counters, ptr %yield) nounwind {
entry:
  %code = load ptr, ptr %segments
  %flags_at = getelementptr ptr, ptr %segments, i64 3
  %stop_flag = load ptr, ptr %flags_at
  %alone = icmp eq i64 %threads, 1
  %wanted_pieces = mul i64 %threads, $pieces_per_thread
  br label %next_step

next_step:
  %step = phi i64 [ 0, %entry ], [ %following_step, %step_done ]
  %all_done = icmp eq i64 %step, %step_count
  br i1 %all_done, label %exit, label %read_step

read_step:
  %row_at = getelementptr %Step, ptr %steps, i64 %step
  %row = load %Step, ptr %row_at
  %kernel_offset = extractvalue %Step %row, 0
  %kernel = getelementptr i8, ptr %code, i64 %kernel_offset
  %arguments_offset = extractvalue %Step %row, 1
  %arguments = getelementptr i8, ptr %code, i64 %arguments_offset
  %units = extractvalue %Step %row, 2
  %most_pieces = extractvalue %Step %row, 3
  %pieces = call i64 @llvm.umin.i64(i64 %most_pieces, i64 %wanted_pieces)
  %step_counters = getelementptr i32, ptr %counters, i64 %step
  br i1 %alone, label %check_stop, label %next_owner

check_stop:
  %stop = load atomic i32, ptr %stop_flag monotonic, align 4
  %stopped = icmp ne i32 %stop, 0
  br i1 %stopped, label %exit, label %run_whole_step

run_whole_step:
  call void %kernel(ptr %segments, ptr %arguments, i64 0, i64 %units, ptr %scratch)
  br label %step_done

next_owner:
  %turn = phi i64 [ 0, %read_step ], [ %following_turn, %owner_done ]
  %finished_before = phi i32 [ 0, %read_step ], [ %finished, %owner_done ]
  %unwrapped = add i64 %me, %turn
  %owner = urem i64 %unwrapped, %threads
  %owner_row = mul i64 %owner, %step_count
  %claimed_at = getelementptr i32, ptr %step_counters, i64 %owner_row
  ; The owner's pieces start at pieces * owner / threads, rounded up, so a lone piece is thread 0's.
  %rounding = sub i64 %threads, 1
  %share = mul i64 %pieces, %owner
  %share_start = add i64 %share, %rounding
  %share_end = add i64 %share_start, %pieces
  %first_piece = udiv i64 %share_start, %threads
  %end_piece = udiv i64 %share_end, %threads
  br label %claim

claim:
  %finished = phi i32 [ %finished_before, %next_owner ], [ %one_more, %piece_done ]
  %claimed = atomicrmw add ptr %claimed_at, i32 1 monotonic
  %claimed_wide = zext i32 %claimed to i64
  %piece = add i64 %first_piece, %claimed_wide
  %got_one = icmp ult i64 %piece, %end_piece
  br i1 %got_one, label %check_stop_piece, label %owner_done

check_stop_piece:
  ; A stopped call still counts its pieces, so that all its threads leave the usual way.
  %stop_piece = load atomic i32, ptr %stop_flag monotonic, align 4
  %skip = icmp ne i32 %stop_piece, 0
  br i1 %skip, label %piece_done, label %run_piece

run_piece:
  %scaled_first = mul i64 %units, %piece
  %scaled_end = add i64 %scaled_first, %units
  %first_unit = udiv i64 %scaled_first, %pieces
  %end_unit = udiv i64 %scaled_end, %pieces
  call void %kernel(ptr %segments, ptr %arguments, i64 %first_unit, i64 %end_unit, ptr %scratch)
  br label %piece_done

piece_done:
  %one_more = add i32 %finished, 1
  br label %claim

owner_done:
  %following_turn = add i64 %turn, 1
  %more_owners = icmp ult i64 %following_turn, %threads
  br i1 %more_owners, label %next_owner, label %report

report:
  %last_row = mul i64 %threads, %step_count
  %total_at = getelementptr i32, ptr %step_counters, i64 %last_row
  %ignored = atomicrmw add ptr %total_at, i32 %finished release
  %pieces_narrow = trunc i64 %pieces to i32
  br label %wait

wait:
  %spins = phi i64 [ 0, %report ], [ %more_spins, %spin ], [ %more_spins, %give_way ]
  %total = load atomic i32, ptr %total_at acquire, align 4
  %complete = icmp eq i32 %total, %pieces_narrow
  br i1 %complete, label %step_done, label %spin

spin:
  $pause
  %more_spins = add i64 %spins, 1
  %long_wait = icmp ugt i64 %spins, $spins_before_yield
  br i1 %long_wait, label %give_way, label %wait

give_way:
  ; The thread that holds the last piece may need this core.
  call void %yield()
  br label %wait

step_done:
  %following_step = add i64 %step, 1
  br label %next_step

exit:
  ret void
}
