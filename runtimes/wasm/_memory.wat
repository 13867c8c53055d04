;; The extension module `_memory`: two things that Python code cannot do. It runs inside the
;; sandbox like the rest of the guest, so no guard rests on it.
(module
  (@dylink.0 (mem-info (memory 128 2) (table 2 0)))
  (import "env" "memory" (memory 0))
  (import "env" "__indirect_function_table" (table 0 funcref))
  (import "env" "__memory_base" (global $data i32))
  (import "env" "__table_base" (global $functions i32))
  (import "env" "PyModule_Create2" (func $new_module (param i32 i32) (result i32)))
  (import "env" "PyBytes_AsString" (func $bytes (param i32) (result i32)))
  (import "env" "Py_GetConstant" (func $constant (param i32) (result i32)))
  (import "env" "_Py_SetImmortal" (func $set_immortal (param i32)))

  ;; Names at 0, 8 and 22. Three PyMethodDef at 28, the last one empty. A PyModuleDef at 76.
  (data (global.get $data) "_memory\00make_immortal\00touch\00")
  (elem (global.get $functions) func $make_immortal $touch)

  (func $none (result i32) (call $constant (i32.const 0)))

  (func $make_immortal (param $module i32) (param $object i32) (result i32)
    (call $set_immortal (local.get $object))
    (call $none))

  ;; Takes bytes with a mark for each 4 KiB page, `w` (0x77) or `r` (0x72). It changes nothing.
  (func $touch (param $module i32) (param $marks i32) (result i32)
    (if (i32.eqz (local.tee $marks (call $bytes (local.get $marks))))
      (then (return (i32.const 0))))
    ;; Writes go first, since a page that is mapped for reading costs four times as much to copy.
    (call $touch_marked (local.get $marks) (i32.const 0x77))
    (call $touch_marked (local.get $marks) (i32.const 0x72))
    (call $none))

  (func $touch_marked (param $marks i32) (param $wanted i32)
    (local $address i32) (local $mark i32)
    (loop $next
      (local.set $mark (i32.load8_u (local.get $marks)))
      (if (i32.eq (local.get $mark) (local.get $wanted))
        (then
          (if (i32.eq (local.get $mark) (i32.const 0x77))
            ;; Unlike a load and a store, this reaches the kernel as a write alone.
            (then (drop (i32.atomic.rmw.add (local.get $address) (i32.const 0))))
            (else (drop (i32.atomic.load (local.get $address)))))))
      (local.set $marks (i32.add (local.get $marks) (i32.const 1)))
      (local.set $address (i32.add (local.get $address) (i32.const 4096)))
      (br_if $next
        (i32.and
          (i32.ne (local.get $mark) (i32.const 0))
          (i32.lt_u (i32.shr_u (local.get $address) (i32.const 16)) (memory.size))))))

  (func $define (param $at i32) (param $name i32) (param $function i32)
    (local.set $at (i32.add (global.get $data) (local.get $at)))
    (i32.store (local.get $at) (i32.add (global.get $data) (local.get $name)))
    (i32.store offset=4 (local.get $at) (i32.add (global.get $functions) (local.get $function)))
    (i32.store offset=8 (local.get $at) (i32.const 8))) ;; METH_O

  (func (export "PyInit__memory") (result i32)
    (local $definition i32)
    (call $define (i32.const 28) (i32.const 8) (i32.const 0))
    (call $define (i32.const 44) (i32.const 22) (i32.const 1))
    (local.set $definition (i32.add (global.get $data) (i32.const 76)))
    (i32.store offset=20 (local.get $definition) (global.get $data)) ;; m_name
    (i32.store offset=32 (local.get $definition) (i32.add (global.get $data) (i32.const 28)))
    (call $new_module (local.get $definition) (i32.const 1013)))) ;; PYTHON_API_VERSION
