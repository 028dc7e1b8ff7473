/* Appends steps. This is the twin of reference_append.py, which explains the method; tests hold the two equal. */
#include "bridge.h"

/* These mirror interface.py, as native.py lays them out. */
#define MAX_DIMS 16
typedef struct { int64_t kind, item_size, rounds, role, offset, heap, bytes, ndim, shape[MAX_DIMS]; } Slot;
enum { IGNORED, COLUMN, FLAG, ROW, OBS, NEXT_OBS };
enum { START, STOP, ROOM, RESETS, UNSHIFTED, ALARM, ROW_SIZE, CAPACITY };
typedef struct { int64_t id, episode, t, state; } Env;
enum { UNSEEN, RUNNING, ENDED, RESTARTED };
typedef struct { int64_t cursor, newest; } Position;
enum { NEEDS_CAST = -1 };

typedef struct {
    Numbers *numbers;
    int32_t *links;
    const Directory *staged;
    Position *positions;
    uint8_t *last, *spare;
    int64_t link_count;
} OpenHeap;

typedef struct {
    int64_t *counters;
    uint8_t *ring;
    Env *envs;
    int64_t ring_slots, env_count, heap_count;
    OpenHeap heaps[];
} Destination;

typedef struct {
    const uint8_t *data;
    union { double f8; float f4; int64_t i8; } scalar;
} Value;

/* The values of one call, each with its slot. */
typedef struct {
    const Slot *slots;
    Value *values;
    int64_t count;
    int has_next;
} Fields;

static int kind_of_format(const char *format) {
    if (*format == '<' || *format == '=' || *format == '@') format++;
    switch (*format) {
    case '?': return 'b';
    case 'b': case 'h': case 'i': case 'l': case 'q': return 'i';
    case 'B': case 'H': case 'I': case 'L': case 'Q': return 'u';
    case 'e': case 'f': case 'd': return 'f';
    case 'Z': return 'c';
    default: return 0;
    }
}

static int store_real(const Slot *slot, double real, Value *value) {
    if (slot->kind != 'f' || slot->item_size < 4) return 0;
    if (slot->item_size == 8) return value->scalar.f8 = real, 1;
    value->scalar.f4 = (float)real;
    return value->scalar.f4 == real || (slot->rounds && isfinite(value->scalar.f4));
}

static int store_integer(const Slot *slot, int64_t integer, Value *value) {
    int64_t bits = slot->kind == 'b' ? 1 : LEAST(8 * slot->item_size - (slot->kind == 'i'), 62);
    if (slot->kind == 'f' || slot->kind == 'c')
        return integer > -(1 << 24) && integer < 1 << 24 && store_real(slot, (double)integer, value);
    value->scalar.i8 = integer;
    return integer < (int64_t)1 << bits && integer >= (slot->kind == 'i' ? -((int64_t)1 << bits) : 0);
}

/* Accepts a value that can be stored as it is. Anything else goes back to Python, to be cast or refused. */
static int accept_value(Loans *loans, const Slot *slot, PyObject *object, int64_t steps, Value *value) {
    int batched = steps >= 0, overflow = 0;
    if (!batched && slot->ndim == 0) {
        value->data = (const uint8_t *)&value->scalar;
        if (PyFloat_Check(object)) return store_real(slot, PyFloat_AsDouble(object), value);
        if (PyLong_CheckExact(object) || PyBool_Check(object)) {
            int64_t integer = PyLong_AsLongLongAndOverflow(object, &overflow);
            return !overflow && store_integer(slot, integer, value);
        }
    }
    if (Py_TYPE(object) != ndarray_type && (batched || slot->ndim || !PyObject_TypeCheck(object, scalar_type))) return 0;
    Py_buffer *view = borrow(loans, object, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT);
    if (!view) return PyErr_Clear(), 0;
    if (view->ndim != slot->ndim + batched || (batched && view->shape[0] != steps)) return 0;
    for (int axis = 0; axis < slot->ndim; axis++)
        if (view->shape[axis + batched] != slot->shape[axis]) return 0;
    int kind = kind_of_format(view->format);
    if (kind == slot->kind && view->itemsize == slot->item_size) return value->data = view->buf, 1;
    return 0;
}

/* A stack's frames, one after another. */
static const uint8_t *frames_of(const OpenHeap *heap, const uint8_t *stack) {
    const Numbers *numbers = heap->numbers;
    if (numbers->outer == 1) return stack;
    deinterleave(heap->spare, stack, numbers->outer, numbers->stack, numbers->row_bytes / numbers->outer);
    return heap->spare;
}

INLINE void write_row(const OpenHeap *heap, int64_t row, const uint8_t *bytes) {
    uint8_t *chunk = (uint8_t *)chunk_of(heap->staged, heap->numbers, row)->address;
    memcpy(chunk + offset_in_chunk(heap->numbers, row), bytes, heap->numbers->row_bytes);
}

INLINE int64_t put(const OpenHeap *heap, Position *position, const uint8_t *frame, int64_t before) {
    Numbers *numbers = heap->numbers;
    int64_t row = position->cursor;
    if (!(row & (numbers->reservation - 1))) row = numbers->head, numbers->head += numbers->reservation;
    position->cursor = row + 1;
    write_row(heap, row, frame);
    if (numbers->stack > 1) heap->links[row % heap->link_count] = before < 0 ? 0 : (int32_t)(row - before);
    return row;
}

/* Stores a stack and makes it the environment's last. Returns whether it followed from the one before. */
INLINE int push(const OpenHeap *heap, int64_t env, const uint8_t *frames) {
    Position *position = &heap->positions[env];
    int64_t size = heap->numbers->row_bytes, stack = heap->numbers->stack, frame = stack - 1, newest = position->newest;
    uint8_t *last = heap->last + env * stack * size;
    int shifted = !frame || (newest >= 0 && !memcmp(frames, last + size, frame * size));
    if (!shifted)
        for (newest = -1, frame = 0; frame + 1 < stack && !memcmp(frames, frames + (frame + 1) * size, size);) frame++;
    for (; frame < stack; frame++) newest = put(heap, position, frames + frame * size, newest);
    position->newest = newest;
    memcpy(last, frames, stack * size);
    return shifted;
}

static int has_room(const Destination *to, int64_t env) {
    for (const OpenHeap *heap = to->heaps; heap < to->heaps + to->heap_count; heap++) {
        int64_t staged = (heap->staged->first + heap->staged->count) << heap->staged->shift;
        if (heap->numbers->head + 2 * heap->numbers->stack + heap->numbers->reservation > staged) return 0;
    }
    return to->counters[STOP] < to->counters[ROOM] && env < to->env_count;
}

static int64_t add_step(const Destination *to, const Fields *fields, int64_t index, int64_t env, int first) {
    int64_t *counters = to->counters, id = counters[STOP];
    uint8_t *row = to->ring + id % to->ring_slots * counters[ROW_SIZE];
    Env *before = &to->envs[env];
    int same = 1, ended = 0, unshifted = 0, has_next = fields->has_next;
    for (int64_t i = 0; i < fields->count; i++) {
        const Slot *slot = &fields->slots[i];
        const uint8_t *data = fields->values[i].data + index * slot->bytes;
        const OpenHeap *heap = &to->heaps[slot->heap];
        switch (slot->role) {
        case FLAG:
            ended |= *data;
            /* fall through */
        case COLUMN:
            copy_value(row + slot->offset, data, slot->bytes);
            break;
        case ROW:
            write_row(heap, id, data);
            heap->numbers->head = id + 1;
            break;
        case OBS: {
            const uint8_t *frames = frames_of(heap, data);
            int repeats = has_next && !memcmp(frames, heap->last + env * slot->bytes, slot->bytes);
            if (!repeats || heap->positions[env].newest < 0) unshifted |= !push(heap, env, frames) && !has_next;
            same &= repeats || !has_next;
            memcpy(row + slot->offset, &heap->positions[env].newest, 8);
            break;
        }
        case NEXT_OBS:
            unshifted |= !push(heap, env, frames_of(heap, data));
            memcpy(row + slot->offset, &heap->positions[env].newest, 8);
            break;
        }
    }
    int continues = first < 0 ? before->state == RUNNING && same : !first && before->state != UNSEEN;
    if (first < 0 && before->state == RUNNING && !same) counters[RESETS]++, counters[ALARM] = 1;
    if (unshifted && (has_next || continues)) counters[UNSHIFTED]++, counters[ALARM] = 1;
    int64_t start = MOST(counters[START], id + 1 - counters[CAPACITY]);
    int linked = before->state != UNSEEN && before->id >= start && (continues || before->state != RESTARTED);
    Step step = {continues ? before->episode : id, continues ? before->t + 1 : 0, (int32_t)env,
                 linked ? (int32_t)(id - before->id) : 0, 0};
    memcpy(row, &step, sizeof step);
    if (linked) ((Step *)(to->ring + before->id % to->ring_slots * counters[ROW_SIZE]))->next = step.prev;
    *before = (Env){id, step.episode, step.t, ended ? ENDED : RUNNING};
    counters[START] = start;
    counters[STOP] = id + 1;
    return id;
}

/* Takes (values, count, envs, firsts, begin, ids). Returns what reference_append.append does, or -2 on an error. */
static int64_t add_steps(Loans *loans, const Destination *to, Fields *fields, PyObject *const *args) {
    int64_t steps = PyLong_AsLongLong(args[1]), index = PyLong_AsLongLong(args[4]), env = 0, first = 0, *ids = NULL;
    const int64_t *envs = NULL, *firsts = NULL;
    if (steps < 0) {
        env = PyLong_AsLongLong(args[2]), first = PyLong_AsLongLong(args[3]);
    } else {
        Py_buffer *e = borrow(loans, args[2], PyBUF_SIMPLE), *f, *out;
        if (!e || !(f = borrow(loans, args[3], PyBUF_SIMPLE)) || !(out = borrow(loans, args[5], PyBUF_WRITABLE))) return -2;
        if (e->len != steps * 8 || f->len != steps * 8 || out->len != steps * 8) return misuse("batch"), -2;
        envs = e->buf, firsts = f->buf, ids = out->buf;
    }
    if (PyErr_Occurred()) return -2;
    for (int64_t i = 0; i < fields->count; i++) {
        if (!accept_value(loans, &fields->slots[i], PyList_GetItem(args[0], i), steps, &fields->values[i])) return NEEDS_CAST;
        fields->has_next |= fields->slots[i].role == NEXT_OBS;
    }
    for (; index < (steps < 0 ? 1 : steps); index++) {
        if (envs) env = envs[index], first = firsts[index];
        if (env >= 0 && !has_room(to, env)) break;
        int64_t id = env < 0 ? -1 : add_step(to, fields, index, env, (int)first);
        if (ids) ids[index] = id;
    }
    return index;
}

/* append(the owner of the memory, a Destination as bytes, the slots as bytes, and the arguments of add_steps) */
PyObject *py_append(PyObject *module, PyObject *const *args, Py_ssize_t arity) {
    (void)module;
    if (arity != 9 || !PyBytes_Check(args[1]) || !PyList_Check(args[3]) ||
        PyBytes_Size(args[2]) != PyList_Size(args[3]) * (Py_ssize_t)sizeof(Slot))
        return misuse("call of append");
    Fields fields = {.slots = (const Slot *)PyBytes_AsString(args[2]), .count = PyList_Size(args[3])};
    Loans loans;
    if (!loans_open(&loans, 3 + fields.count)) return NULL;
    int64_t done = -2;
    if (!(fields.values = PyMem_Calloc(fields.count, sizeof(Value)))) PyErr_NoMemory();
    else done = add_steps(&loans, (const Destination *)PyBytes_AsString(args[1]), &fields, args + 3);
    PyMem_Free(fields.values);
    loans_close(&loans);
    return done == -2 ? NULL : PyLong_FromLongLong(done);
}
