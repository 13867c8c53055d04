;; An extension module for the snapshot, since Python code cannot make an object immortal.
;; Importing it does that to each object in the list `sys.to_make_immortal`, and then fails with
;; a SystemError, as it has no module to give.
(module
  (@dylink.0 (mem-info (memory 32 0)))
  (import "env" "memory" (memory 0))
  (import "env" "__memory_base" (global $name i32))
  (import "env" "PySys_GetObject" (func $from_sys (param i32) (result i32)))
  (import "env" "PyList_Size" (func $size (param i32) (result i32)))
  (import "env" "PyList_GetItem" (func $item (param i32 i32) (result i32)))
  (import "env" "_Py_SetImmortal" (func $make_immortal (param i32)))
  (data (global.get $name) "to_make_immortal\00")

  (func (export "PyInit__immortal") (result i32)
    (local $objects i32) (local $left i32)
    (local.set $objects (call $from_sys (global.get $name)))
    (local.set $left (call $size (local.get $objects)))
    (loop $next
      (if (i32.gt_s (local.get $left) (i32.const 0))
        (then
          (local.set $left (i32.sub (local.get $left) (i32.const 1)))
          (call $make_immortal (call $item (local.get $objects) (local.get $left)))
          (br $next))))
    (i32.const 0)))
