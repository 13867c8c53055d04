;; Gives every build the same hash secret, so that a set of strings has the same order on every
;; replica and a paused run can resume on any of them. Fuel bounds what hash flooding can cost.
;;
;; componentize-py passes no environment to CPython, but it links this library in and runs its
;; constructor before CPython starts.
(module
  (@dylink.0 (mem-info (memory 32 0)) (needed "libc.so"))
  (import "env" "memory" (memory 0))
  (import "env" "__memory_base" (global $data i32))
  (import "env" "putenv" (func $putenv (param i32) (result i32)))

  (data (global.get $data) "PYTHONHASHSEED=0\00")

  (func (export "__wasm_call_ctors")
    (drop (call $putenv (global.get $data)))))
