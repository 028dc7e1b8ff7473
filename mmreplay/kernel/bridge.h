/* Borrowing memory from Python objects for the length of one call. */
#ifndef MMREPLAY_BRIDGE_H
#define MMREPLAY_BRIDGE_H

#include <Python.h>

/* In the headers of Python 3.12 these take no reference, which a wheel that also runs on 3.11 must. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE

#include "core.h"

extern PyTypeObject *ndarray_type, *scalar_type;

#define LOANS_ON_STACK 32
typedef struct {
    Py_buffer *views, on_stack[LOANS_ON_STACK];
    Py_ssize_t count, room;
} Loans;

/* Each returns NULL or 0, with an exception set, on failure. */
static inline PyObject *misuse(const char *what) { return PyErr_Format(PyExc_SystemError, "mmreplay kernel: bad %s", what); }

static inline int loans_open(Loans *loans, Py_ssize_t room) {
    loans->count = 0;
    loans->room = room;
    loans->views = room <= LOANS_ON_STACK ? loans->on_stack : PyMem_Malloc(room * sizeof(Py_buffer));
    if (!loans->views) PyErr_NoMemory();
    return loans->views != NULL;
}

static inline void loans_close(Loans *loans) {
    while (loans->count) PyBuffer_Release(&loans->views[--loans->count]);
    if (loans->views != loans->on_stack) PyMem_Free(loans->views);
}

static inline Py_buffer *borrow(Loans *loans, PyObject *object, int flags) {
    if (!object) return NULL;
    if (loans->count == loans->room) return (Py_buffer *)misuse("count of buffers");
    if (PyObject_GetBuffer(object, &loans->views[loans->count], flags)) return NULL;
    return &loans->views[loans->count++];
}

PyObject *py_append(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
