/* Borrowing memory from Python objects for the length of one call. */
#ifndef MMREPLAY_BRIDGE_H
#define MMREPLAY_BRIDGE_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "core.h"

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

PyObject *misuse(const char *what);
PyObject *append(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
