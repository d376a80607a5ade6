"""The two IRs. `tile/` says what a kernel computes, and `gpu/` how. Both use `func`, `scf` and `arith.constant`.

types                    tiles and memories, and `shape_of`, `dtype_of` and `layout_of` for any value
kernel                   a function with what its header says
builder                  makes ops
walking, editing         the queries and edits that passes share
marks, records           typed attributes, made from dataclasses
syntax, text             the text of an op and of a module, printed and parsed
concrete                 the metaclass of ops and types
formulas, narrowing      scalar arithmetic as a launcher's formula; dots whose operands were only widened
"""
