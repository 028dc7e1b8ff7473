/* The kernel's Python functions: they check sizes, release the GIL and call into core.h. */
#include "bridge.h"

#define FUNCTION(name, arity, room, body)                                                \
    static PyObject *py_##name(PyObject *module, PyObject *const *args, Py_ssize_t n) {  \
        Loans loans;                                                                     \
        (void)module;                                                                    \
        if (n != arity) return misuse("call of " #name);                                 \
        if (!loans_open(&loans, room)) return NULL;                                      \
        PyObject *result = body(&loans, args);                                           \
        loans_close(&loans);                                                             \
        return result;                                                                   \
    }

/* gather(heap, [(refs, out), ...], units, history, outer, threads) -> (status, row at fault) */
static PyObject *call_gather(Loans *loans, PyObject *const *args) {
    Request request = {.target_count = PyList_Size(args[1]), .units = PyLong_AsLongLong(args[2]),
                       .history = PyLong_AsLongLong(args[3]), .outer = PyLong_AsLongLong(args[4]),
                       .threads = PyLong_AsLongLong(args[5])};
    if (PyErr_Occurred() || !borrow_heap(loans, args[0], &request.heap)) return NULL;
    if (request.target_count > MAX_TARGETS || request.units < 1 || request.history < 1 || request.outer < 1 ||
        request.heap.row_bytes % request.outer)
        return misuse("request");
    for (int t = 0; t < request.target_count; t++) {
        PyObject *pair = PyList_GetItem(args[1], t);
        Py_buffer *refs = borrow(loans, PyTuple_GetItem(pair, 0), PyBUF_SIMPLE), *out;
        if (!refs || !(out = borrow(loans, PyTuple_GetItem(pair, 1), PyBUF_WRITABLE))) return NULL;
        int64_t count = refs->len / 8, per_item = request.units * request.history;
        if (!count || count % per_item || out->len != count * request.heap.depth * request.heap.row_bytes) return misuse("target");
        request.targets[t] = (Target){refs->buf, out->buf, count / per_item};
    }
    int64_t row = 0;
    int status;
    guard_arm();
    Py_BEGIN_ALLOW_THREADS
    status = gather(&request, &row);
    Py_END_ALLOW_THREADS
    guard_disarm();
    return status == NO_MEMORY ? PyErr_NoMemory() : Py_BuildValue("iL", status, (long long)row);
}
FUNCTION(gather, 6, LOANS_PER_HEAP + 2 * MAX_TARGETS, call_gather)

/* take(ring, row size, ids, [offset, ...], [out, ...]): columns of the ring's rows, and zeros for negative ids. */
static PyObject *call_take(Loans *loans, PyObject *const *args) {
    Py_buffer *ring = borrow(loans, args[0], PyBUF_SIMPLE), *ids;
    if (!ring || !(ids = borrow(loans, args[2], PyBUF_SIMPLE))) return NULL;
    int64_t row_size = PyLong_AsLongLong(args[1]), count = ids->len / 8;
    if (row_size < 1 || ring->len < row_size) return misuse("ring");
    if (!count) Py_RETURN_NONE;
    const uint8_t **rows = PyMem_Malloc(count * sizeof *rows);
    if (!rows) return PyErr_NoMemory();
    for (int64_t i = 0, slots = ring->len / row_size; i < count; i++) {
        int64_t id = ((const int64_t *)ids->buf)[i];
        rows[i] = id < 0 ? NULL : (const uint8_t *)ring->buf + id % slots * row_size;
        if (!rows[i]) continue;
        __builtin_prefetch(rows[i]);
        __builtin_prefetch(rows[i] + row_size - 1);
    }
    for (Py_ssize_t column = 0; column < PyList_Size(args[4]); column++) {
        PyObject *place = PyList_GetItem(args[3], column);
        Py_buffer *out = place ? borrow(loans, PyList_GetItem(args[4], column), PyBUF_WRITABLE) : NULL;
        if (!out) break;
        int64_t offset = PyLong_AsLongLong(place), size = out->len / count;
        if (offset < 0 || offset + size > row_size) {
            misuse("column");
            break;
        }
        uint8_t *to = out->buf;
        for (int64_t i = 0; i < count; i++, to += size) {
            if (rows[i]) copy_value(to, rows[i] + offset, size);
            else memset(to, 0, size);
        }
    }
    PyMem_Free(rows);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
FUNCTION(take, 5, 2 + MOST(0, PyList_Size(args[4])), call_take)

/* walk(ring, row size, first live id, paths, length, backward, across episodes): see Steps.walk in index/steps.py. */
static PyObject *call_walk(Loans *loans, PyObject *const *args) {
    Py_buffer *ring = borrow(loans, args[0], PyBUF_SIMPLE), *out;
    if (!ring || !(out = borrow(loans, args[3], PyBUF_WRITABLE))) return NULL;
    int64_t row_size = PyLong_AsLongLong(args[1]), start = PyLong_AsLongLong(args[2]), length = PyLong_AsLongLong(args[4]);
    int backward = PyObject_IsTrue(args[5]), across = PyObject_IsTrue(args[6]);
    if (row_size < (int64_t)sizeof(Step) || ring->len < row_size || start < 0 || length < 1 || out->len / 8 % length)
        return misuse("walk");
    int64_t *paths = out->buf, count = out->len / 8, slots = ring->len / row_size;
#define STEP(id) ((const Step *)((const uint8_t *)ring->buf + (id) % slots * row_size))
    for (int64_t place = 1; place < length; place++) /* a step of every path at a time, so that the misses overlap */
        for (int64_t at = place; at < count; at += length) {
            int64_t id = paths[at - 1];
            if (id < 0) continue;
            int64_t gap = backward ? STEP(id)->prev : STEP(id)->next, found = backward ? id - gap : id + gap;
            if (gap > 0 && found >= start && (across || STEP(backward ? id : found)->t > 0)) paths[at] = found;
        }
    Py_RETURN_NONE;
}
FUNCTION(walk, 7, 2, call_walk)

/* seal(rows, chunk size, out): copies each chunk to `out`, followed by its checksum. */
static PyObject *call_seal(Loans *loans, PyObject *const *args) {
    Py_buffer *rows = borrow(loans, args[0], PyBUF_SIMPLE), *out;
    if (!rows || !(out = borrow(loans, args[2], PyBUF_WRITABLE))) return NULL;
    int64_t size = PyLong_AsLongLong(args[1]);
    if (size < 1 || rows->len % size || out->len != rows->len / size * (size + 4)) return misuse("chunks");
    Py_BEGIN_ALLOW_THREADS
    const uint8_t *from = rows->buf, *end = from + rows->len;
    for (uint8_t *to = out->buf; from < end; from += size, to += size + 4) {
        memcpy(to, from, size);
        uint32_t crc = crc32c(from, size);
        memcpy(to + size, &crc, 4);
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
FUNCTION(seal, 3, 2, call_seal)

/* Both tree functions take (nodes, levels, slots, numbers). */
static int borrow_tree(Loans *loans, PyObject *const *args) {
    for (int i = 0; i < 4; i++)
        if (!borrow(loans, args[i], PyBUF_SIMPLE)) return 0;
    const Py_buffer *v = loans->views;
    if (v[1].len >= 16 && v[2].len == v[3].len && ((int64_t *)v[1].buf)[v[1].len / 8 - 1] < v[0].len / 8) return 1;
    return misuse("tree"), 0;
}

static PyObject *call_tree_set(Loans *loans, PyObject *const *args) {
    if (!borrow_tree(loans, args)) return NULL;
    const Py_buffer *v = loans->views;
    const int64_t *levels = v[1].buf, *slots = v[2].buf;
    for (int64_t i = 0; i < v[2].len / 8; i++)
        if (slots[i] < 0 || slots[i] >= levels[1]) return misuse("slot");
    tree_set(v[0].buf, levels, v[1].len / 8, slots, v[3].buf, v[2].len / 8);
    Py_RETURN_NONE;
}
FUNCTION(tree_set, 4, 4, call_tree_set)

static PyObject *call_tree_find(Loans *loans, PyObject *const *args) {
    if (!borrow_tree(loans, args)) return NULL;
    const Py_buffer *v = loans->views;
    tree_find(v[0].buf, v[1].buf, v[1].len / 8, v[3].buf, v[2].buf, v[2].len / 8);
    Py_RETURN_NONE;
}
FUNCTION(tree_find, 4, 4, call_tree_find)

#define METHOD(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    METHOD("gather", py_gather),     METHOD("take", py_take),           METHOD("seal", py_seal),
    METHOD("tree_set", py_tree_set), METHOD("tree_find", py_tree_find), METHOD("append", append),
    METHOD("walk", py_walk),         {NULL, NULL, 0, NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *numpy = PyImport_ImportModule("numpy");
    if (!numpy) return NULL;
    ndarray_type = (PyTypeObject *)PyObject_GetAttrString(numpy, "ndarray");
    scalar_type = ndarray_type ? (PyTypeObject *)PyObject_GetAttrString(numpy, "generic") : NULL;
    Py_DECREF(numpy);
    if (!scalar_type) return NULL;
#define INTERN(name) if (!(name##_name = PyUnicode_InternFromString(#name))) return NULL;
    ATTRIBUTES(INTERN)
    crc32c_init();
    gather_init();
    pool_init();
    return PyModule_Create(&definition);
}
