(* Collects garbage under a deep stack, whose roots the runtime finds by return address. *)
let rec build n = if n = 0 then (Gc.compact (); []) else let text = string_of_int n in let rest = build (n - 1) in text :: rest

let () =
  for round = 1 to 5 do
    let total = List.fold_left (fun sum text -> sum + Hashtbl.hash text) 0 (build (3000 * round)) in
    try if round mod 2 = 0 then raise Exit else Printf.printf "%d\n" total with Exit -> print_endline "even"
  done
