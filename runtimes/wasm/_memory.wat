;; The extension module `_memory`: makes objects immortal, which Python code cannot do. It runs
;; inside the sandbox like the rest of the guest, and no limit or policy rule depends on it.
(module
  (@dylink.0 (mem-info (memory 128 2) (table 1 0)))
  (import "env" "memory" (memory 0))
  (import "env" "__indirect_function_table" (table 0 funcref))
  (import "env" "__memory_base" (global $data i32))
  (import "env" "__table_base" (global $functions i32))
  (import "env" "PyModule_Create2" (func $new_module (param i32 i32) (result i32)))
  (import "env" "Py_GetConstant" (func $constant (param i32) (result i32)))
  (import "env" "_Py_SetImmortal" (func $set_immortal (param i32)))

  ;; Names at 0 and 8. Two PyMethodDef at 28, the last one empty. A PyModuleDef at 76.
  (data (global.get $data) "_memory\00make_immortal\00")
  (elem (global.get $functions) func $make_immortal)

  (func $none (result i32) (call $constant (i32.const 0)))

  (func $make_immortal (param $module i32) (param $object i32) (result i32)
    (call $set_immortal (local.get $object))
    (call $none))

  (func $define (param $at i32) (param $name i32) (param $function i32)
    (local.set $at (i32.add (global.get $data) (local.get $at)))
    (i32.store (local.get $at) (i32.add (global.get $data) (local.get $name)))
    (i32.store offset=4 (local.get $at) (i32.add (global.get $functions) (local.get $function)))
    (i32.store offset=8 (local.get $at) (i32.const 8))) ;; METH_O

  (func (export "PyInit__memory") (result i32)
    (local $definition i32)
    (call $define (i32.const 28) (i32.const 8) (i32.const 0))
    (local.set $definition (i32.add (global.get $data) (i32.const 76)))
    (i32.store offset=20 (local.get $definition) (global.get $data)) ;; m_name
    (i32.store offset=32 (local.get $definition) (i32.add (global.get $data) (i32.const 28)))
    (call $new_module (local.get $definition) (i32.const 1013)))) ;; PYTHON_API_VERSION
