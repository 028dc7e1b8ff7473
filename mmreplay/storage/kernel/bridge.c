#include "bridge.h"

#define DEFINE(name) PyObject *name##_name;
ATTRIBUTES(DEFINE)
PyTypeObject *ndarray_type, *scalar_type;

PyObject *misuse(const char *what) { return PyErr_Format(PyExc_SystemError, "mmreplay kernel: bad %s", what); }

int loans_open(Loans *loans, Py_ssize_t room) {
    loans->count = 0;
    loans->room = room;
    loans->views = room <= LOANS_ON_STACK ? loans->on_stack : PyMem_Malloc(room * sizeof(Py_buffer));
    if (!loans->views) PyErr_NoMemory();
    return loans->views != NULL;
}

void loans_close(Loans *loans) {
    while (loans->count) PyBuffer_Release(&loans->views[--loans->count]);
    if (loans->views != loans->on_stack) PyMem_Free(loans->views);
}

Py_buffer *borrow(Loans *loans, PyObject *object, int flags) {
    if (!object) return NULL;
    if (loans->count == loans->room) return (Py_buffer *)misuse("count of buffers");
    if (PyObject_GetBuffer(object, &loans->views[loans->count], flags)) return NULL;
    return &loans->views[loans->count++];
}

Py_buffer *borrow_attribute(Loans *loans, PyObject *owner, PyObject *name) {
    PyObject *object = owner ? PyObject_GetAttr(owner, name) : NULL;
    Py_buffer *view = borrow(loans, object, PyBUF_WRITABLE);
    Py_XDECREF(object);
    return view;
}

Py_buffer *borrow_ring(Loans *loans, PyObject *owner, PyObject *name) {
    PyObject *ring = PyObject_GetAttr(owner, name);
    Py_buffer *view = borrow_attribute(loans, ring, data_name);
    Py_XDECREF(ring);
    return view && !view->len ? (Py_buffer *)misuse("ring") : view;
}

int64_t *borrow_heap(Loans *loans, PyObject *object, Heap *heap) {
    Py_buffer *numbers, *chunks, *links;
    if (!(numbers = borrow_attribute(loans, object, numbers_name))) return NULL;
    if (numbers->len != HEAP_NUMBERS * 8) return (int64_t *)misuse("heap");
    if (!(chunks = borrow_ring(loans, object, chunks_name))) return NULL;
    int64_t *n = numbers->buf;
    *heap = (Heap){.chunks = chunks->buf, .chunk_count = chunks->len / sizeof(Chunk), .row_bytes = n[ROW_BYTES],
                   .chunk_shift = n[CHUNK_SHIFT], .depth = n[DEPTH], .outer = n[OUTER], .run = n[RUN],
                   .floor = n[FLOOR], .head = n[HEAD], .staged = n[STAGED]};
    if (heap->depth > 1) {
        if (!(links = borrow_ring(loans, object, links_name))) return NULL;
        heap->links = links->buf;
        heap->link_count = links->len / 4;
    }
    return n;
}
