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
    int64_t role, bytes, offset, heap; /* as in its slot, where they are too far apart for the loop */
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

/* A heap, with what does not change during a call copied out of the memory that every write might alias. */
typedef struct { int64_t size, stack, shift, reservation, most_head, block; uint8_t *rows; } Cursor;

static Cursor cursor_for(const OpenHeap *heap) {
    const Numbers *numbers = heap->numbers;
    int64_t staged = (heap->staged->first + heap->staged->count) << heap->staged->shift;
    return (Cursor){numbers->row_bytes, numbers->stack, heap->staged->shift, numbers->reservation,
                    staged - 2 * numbers->stack - numbers->reservation, -1, NULL};
}

/* The rows of a block that is still appended to are contiguous. */
INLINE void write_row(const OpenHeap *heap, Cursor *cursor, int64_t row, const uint8_t *bytes, int64_t size) {
    if (UNLIKELY(row >> cursor->shift != cursor->block)) {
        cursor->block = row >> cursor->shift;
        cursor->rows = (uint8_t *)chunk_of(heap->staged, heap->numbers, cursor->block << cursor->shift)->address;
    }
    copy_value(cursor->rows + (row - (cursor->block << cursor->shift)) * size, bytes, size);
}

/* Stores a stack and makes it the environment's last. Returns whether it followed from the one before. */
INLINE int push(const OpenHeap *heap, Cursor *cursor, int64_t env, const uint8_t *frames, int64_t stack) {
    Position *position = &heap->positions[env];
    int64_t size = cursor->size, frame = stack - 1, newest = position->newest, row = position->cursor;
    uint8_t *last = heap->last + env * stack * size;
    int shifted = !frame || (newest >= 0 && is_same(frames, last + size, frame * size));
    if (!shifted)
        for (newest = -1, frame = 0; frame + 1 < stack && is_same(frames, frames + (frame + 1) * size, size);) frame++;
    for (; frame < stack; frame++, newest = row++) {
        if (!(row & (cursor->reservation - 1))) row = heap->numbers->head, heap->numbers->head += cursor->reservation;
        write_row(heap, cursor, row, frames + frame * size, size);
        if (stack > 1) heap->links[row % heap->link_count] = newest < 0 ? 0 : (int32_t)(row - newest);
    }
    *position = (Position){row, newest};
    copy_value(last, frames, stack * size);
    return shifted;
}

enum { DIFFERS = 1, IS_UNSHIFTED = 2 };

/* Stores one step's observation, or its next one. Returns what it found. */
INLINE int observe(const OpenHeap *heap, Cursor *cursor, int64_t env, const uint8_t *data, int is_expected, int64_t stack) {
    const uint8_t *frames = stack > 1 ? frames_of(heap, data) : data;
    int repeats = is_expected && is_same(frames, heap->last + env * stack * cursor->size, stack * cursor->size);
    if (repeats && heap->positions[env].newest >= 0) return 0;
    int shifted = push(heap, cursor, env, frames, stack);
    return is_expected ? DIFFERS * !repeats : IS_UNSHIFTED * !shifted;
}

/* The step table's counters, during a call. */
typedef struct { int64_t start, stop, slot, room, capacity, row_size; } Progress;

INLINE int has_room(const Destination *to, const Cursor *cursors, const Progress *now, int64_t env) {
    for (int64_t h = 0; h < to->heap_count; h++)
        if (to->heaps[h].numbers->head > cursors[h].most_head) return 0;
    return now->stop < now->room && env < to->env_count;
}

INLINE void add_step(const Destination *to, const Fields *fields, Cursor *cursors, Progress *now, int64_t index, int64_t env, int first) {
    const int64_t id = now->stop;
    uint8_t *row = to->ring + now->slot * now->row_size;
    int found = 0, ended = 0, has_next = fields->has_next;
    __builtin_prefetch(row + 16 * now->row_size, 1);
    for (const Value *value = fields->values, *end = value + fields->count; value < end; value++) {
        const int64_t bytes = value->bytes, role = value->role;
        const uint8_t *data = value->data + index * bytes;
        const OpenHeap *heap = &to->heaps[value->heap];
        Cursor *cursor = &cursors[value->heap];
        if (role == FLAG) {
            ended |= row[value->offset] = *data;
        } else if (role == COLUMN) {
            copy_value(row + value->offset, data, bytes);
        } else if (role == ROW) {
            write_row(heap, cursor, id, data, bytes);
            heap->numbers->head = id + 1;
        } else if (role != IGNORED) {
            int is_expected = role == OBS && has_next; /* to repeat the last next_obs */
            found |= cursor->stack == 1 ? observe(heap, cursor, env, data, is_expected, 1)
                                        : observe(heap, cursor, env, data, is_expected, cursor->stack);
            memcpy(row + value->offset, &heap->positions[env].newest, 8);
        }
    }

    const Env before = to->envs[env];
    int continues = first < 0 ? before.state == RUNNING && !(found & DIFFERS) : !first && before.state != UNSEEN;
    if (UNLIKELY(found)) {
        if (first < 0 && before.state == RUNNING && (found & DIFFERS)) to->counters[RESETS]++, to->counters[ALARM] = 1;
        if ((found & IS_UNSHIFTED) && (has_next || continues)) to->counters[UNSHIFTED]++, to->counters[ALARM] = 1;
    }
    now->start = MOST(now->start, id + 1 - now->capacity);
    int linked = before.state != UNSEEN && before.id >= now->start && (continues || before.state != RESTARTED);
    Step step = {continues ? before.episode : id, continues ? before.t + 1 : 0, (int32_t)env,
                 linked ? (int32_t)(id - before.id) : 0, 0};
    *(Step *)row = step;
    if (linked) {
        int64_t slot = now->slot - step.prev + (now->slot < step.prev ? to->ring_slots : 0);
        ((Step *)(to->ring + slot * now->row_size))->next = step.prev;
    }
    to->envs[env] = (Env){id, step.episode, step.t, ended ? ENDED : RUNNING};
    now->stop++, now->slot = now->slot + 1 < to->ring_slots ? now->slot + 1 : 0;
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
        const Slot *slot = &fields->slots[i];
        Value *value = &fields->values[i];
        value->role = slot->role, value->bytes = slot->bytes, value->offset = slot->offset, value->heap = slot->heap;
        fields->has_next |= slot->role == NEXT_OBS;
    }
    Cursor *cursors = (Cursor *)(fields->values + fields->count);
    for (int64_t h = 0; h < to->heap_count; h++) cursors[h] = cursor_for(&to->heaps[h]);
    int64_t *counters = to->counters;
    Progress now = {counters[START], counters[STOP], counters[STOP] % to->ring_slots, counters[ROOM], counters[CAPACITY], counters[ROW_SIZE]};
    for (; index < (steps < 0 ? 1 : steps); index++) {
        if (envs) env = envs[index], first = firsts[index];
        if (env >= 0 && !has_room(to, cursors, &now, env)) break;
        if (ids) ids[index] = env < 0 ? -1 : now.stop;
        if (env >= 0) add_step(to, fields, cursors, &now, index, env, (int)first);
    }
    counters[START] = now.start, counters[STOP] = now.stop;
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
    if (!(fields.values = PyMem_Calloc(fields.count, sizeof(Value) + sizeof(Cursor)))) PyErr_NoMemory();
    else done = add_steps(&loans, (const Destination *)PyBytes_AsString(args[1]), &fields, args + 3);
    PyMem_Free(fields.values);
    loans_close(&loans);
    return done == -2 ? NULL : PyLong_FromLongLong(done);
}
