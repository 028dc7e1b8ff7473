#include "bridge.h"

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
