/* Borrowing memory from Python objects for the length of one call. */
#ifndef MMREPLAY_BRIDGE_H
#define MMREPLAY_BRIDGE_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "core.h"

#define ATTRIBUTES(X) \
    X(data) X(numbers) X(chunks) X(links) X(heap) X(positions) X(last) X(ring) X(counters) X(envs) X(layout) X(spare)
#define DECLARE(name) extern PyObject *name##_name;
ATTRIBUTES(DECLARE)
#undef DECLARE
extern PyTypeObject *ndarray_type, *scalar_type;

#define LOANS_ON_STACK 32
typedef struct {
    Py_buffer *views, on_stack[LOANS_ON_STACK];
    Py_ssize_t count, room;
} Loans;

/* Each returns NULL or 0, with an exception set, on failure. */
int loans_open(Loans *loans, Py_ssize_t room);
void loans_close(Loans *loans);
Py_buffer *borrow(Loans *loans, PyObject *object, int flags);
Py_buffer *borrow_attribute(Loans *loans, PyObject *owner, PyObject *name);
Py_buffer *borrow_ring(Loans *loans, PyObject *owner, PyObject *name);

/* Mirrors the indices of Heap.numbers in storage/heap.py. */
enum { ROW_BYTES, CHUNK_SHIFT, DEPTH, OUTER, RUN, FLOOR, HEAD, STAGED, HEAP_NUMBERS };
#define LOANS_PER_HEAP 3
int64_t *borrow_heap(Loans *loans, PyObject *object, Heap *heap); /* returns the heap's numbers */

PyObject *misuse(const char *what);
PyObject *append(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
