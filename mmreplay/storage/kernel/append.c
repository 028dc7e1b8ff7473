/* Appends steps. This is the twin of store/append.py, which explains the method; tests hold the two equal. */
#include "bridge.h"

/* These mirror store/append.py and index/steps.py. */
#define MAX_DIMS 16
typedef struct { int64_t kind, item_size, rounds, role, offset, lane, bytes, ndim, shape[MAX_DIMS]; } Slot;
enum { IGNORED, COLUMN, FLAG, ROW, OBS, NEXT_OBS };
enum { START, STOP, ROOM, RESETS, UNSHIFTED, ALARM, ROW_SIZE, CAPACITY, COUNTERS };
typedef struct { int64_t id, episode, t, state; } Env;
enum { UNSEEN, RUNNING, ENDED, RESTARTED };
typedef struct { int64_t cursor, newest; } Position;
enum { NEEDS_CAST = -1 };

typedef struct {
    Heap heap;
    int64_t *numbers, env_count, stack_bytes;
    Position *positions;
    uint8_t *last, *spare;
} Lane;

typedef struct {
    const uint8_t *data;
    union { double f8; float f4; int64_t i8; } scalar;
} Value;

typedef struct {
    const Slot *slots;
    Value *values;
    Lane *lanes;
    Env *envs;
    uint8_t *ring;
    int64_t *counters, slot_count, lane_count, env_count, ring_slots;
} Table;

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

static const uint8_t *apart(const Lane *lane, const uint8_t *stack, uint8_t *frames) {
    const Heap *heap = &lane->heap;
    if (heap->outer == 1) return stack;
    deinterleave(frames, stack, heap->outer, heap->depth, heap->row_bytes / heap->outer);
    return frames;
}

INLINE void write_row(const Heap *heap, int64_t row, const uint8_t *bytes) {
    memcpy((uint8_t *)chunk_of(heap, row)->address + offset_in_chunk(heap, row), bytes, heap->row_bytes);
}

INLINE int64_t put(Heap *heap, Position *position, const uint8_t *frame, int64_t before) {
    int64_t row = position->cursor;
    if (!(row & (heap->run - 1))) row = heap->head, heap->head += heap->run;
    position->cursor = row + 1;
    write_row(heap, row, frame);
    if (heap->depth > 1) heap->links[row % heap->link_count] = before < 0 ? 0 : (int32_t)(row - before);
    return row;
}

/* Stores a stack and makes it the environment's last. Returns whether it followed from the one before. */
INLINE int push(Lane *lane, int64_t env, const uint8_t *frames) {
    Heap *heap = &lane->heap;
    Position *position = &lane->positions[env];
    uint8_t *last = lane->last + env * lane->stack_bytes;
    int64_t size = heap->row_bytes, frame = heap->depth - 1, newest = position->newest;
    int shifted = !frame || (newest >= 0 && !memcmp(frames, last + size, frame * size));
    if (!shifted)
        for (newest = -1, frame = 0; frame + 1 < heap->depth && !memcmp(frames, frames + (frame + 1) * size, size);) frame++;
    for (; frame < heap->depth; frame++) newest = put(heap, position, frames + frame * size, newest);
    position->newest = newest;
    memcpy(last, frames, lane->stack_bytes);
    return shifted;
}

static int has_room(const Table *table, int64_t env) {
    if (table->counters[STOP] >= table->counters[ROOM] || env >= table->env_count) return 0;
    for (const Lane *lane = table->lanes; lane < table->lanes + table->lane_count; lane++)
        if (env >= lane->env_count || lane->heap.head + 2 * lane->heap.depth + lane->heap.run > lane->heap.staged) return 0;
    return 1;
}

static void count(Table *table, int counter) {
    table->counters[counter]++;
    table->counters[ALARM] = 1;
}

static int64_t add_step(Table *table, int64_t index, int64_t env, int first, int has_next) {
    int64_t *counters = table->counters, id = counters[STOP];
    uint8_t *row = table->ring + id % table->ring_slots * counters[ROW_SIZE];
    Env *before = &table->envs[env];
    int same = 1, ended = 0, unshifted = 0;
    for (int64_t i = 0; i < table->slot_count; i++) {
        const Slot *slot = &table->slots[i];
        const uint8_t *data = table->values[i].data + index * slot->bytes;
        Lane *lane = &table->lanes[slot->lane];
        switch (slot->role) {
        case FLAG:
            ended |= *data;
            /* fall through */
        case COLUMN:
            copy_value(row + slot->offset, data, slot->bytes);
            break;
        case ROW:
            write_row(&lane->heap, id, data);
            lane->heap.head = id + 1;
            break;
        case OBS: {
            const uint8_t *frames = apart(lane, data, lane->spare);
            int repeats = has_next && !memcmp(frames, lane->last + env * lane->stack_bytes, lane->stack_bytes);
            if (!repeats || lane->positions[env].newest < 0) unshifted |= !push(lane, env, frames) && !has_next;
            same &= repeats || !has_next;
            memcpy(row + slot->offset, &lane->positions[env].newest, 8);
            break;
        }
        case NEXT_OBS:
            unshifted |= !push(lane, env, apart(lane, data, lane->spare));
            memcpy(row + slot->offset, &lane->positions[env].newest, 8);
            break;
        }
    }
    int continues = first < 0 ? before->state == RUNNING && same : !first && before->state != UNSEEN;
    if (first < 0 && before->state == RUNNING && !same) count(table, RESETS);
    if (unshifted && (has_next || continues)) count(table, UNSHIFTED);
    int64_t start = MOST(counters[START], id + 1 - counters[CAPACITY]);
    int linked = before->state != UNSEEN && before->id >= start && (continues || before->state != RESTARTED);
    Step step = {continues ? before->episode : id, continues ? before->t + 1 : 0, (int32_t)env,
                 linked ? (int32_t)(id - before->id) : 0, 0};
    memcpy(row, &step, sizeof step);
    if (linked) ((Step *)(table->ring + before->id % table->ring_slots * counters[ROW_SIZE]))->next = step.prev;
    *before = (Env){id, step.episode, step.t, ended ? ENDED : RUNNING};
    counters[START] = start;
    counters[STOP] = id + 1;
    return id;
}

static int borrow_lane(Loans *loans, PyObject *object, Lane *lane) {
    PyObject *heap = PyObject_GetAttr(object, heap_name);
    lane->numbers = heap ? borrow_heap(loans, heap, &lane->heap) : NULL;
    Py_XDECREF(heap);
    Py_buffer *positions, *last, *spare;
    if (!lane->numbers || !(positions = borrow_attribute(loans, object, positions_name)) ||
        !(last = borrow_attribute(loans, object, last_name)))
        return 0;
    lane->stack_bytes = lane->heap.depth * lane->heap.row_bytes;
    lane->positions = positions->buf;
    lane->last = last->buf;
    lane->env_count = LEAST(positions->len / (int64_t)sizeof(Position), last->len / lane->stack_bytes);
    if (lane->heap.outer > 1) {
        if (!(spare = borrow_attribute(loans, object, spare_name))) return 0;
        if (spare->len < lane->stack_bytes) return misuse("lane"), 0;
        lane->spare = spare->buf;
    }
    return 1;
}

static int borrow_table(Loans *loans, PyObject *appender, PyObject *lanes, Table *table) {
    Py_buffer *layout, *counters, *envs, *ring;
    if (!(layout = borrow_attribute(loans, appender, layout_name)) ||
        !(counters = borrow_attribute(loans, appender, counters_name)) ||
        !(envs = borrow_attribute(loans, appender, envs_name)) || !(ring = borrow_ring(loans, appender, ring_name)))
        return 0;
    if (layout->len != table->slot_count * (int64_t)sizeof(Slot) || counters->len != COUNTERS * 8)
        return misuse("table"), 0;
    table->slots = layout->buf;
    table->counters = counters->buf;
    table->envs = envs->buf;
    table->env_count = envs->len / sizeof(Env);
    table->ring = ring->buf;
    table->ring_slots = ring->len / table->counters[ROW_SIZE];
    for (int64_t i = 0; i < table->lane_count; i++)
        if (!borrow_lane(loans, PyList_GetItem(lanes, i), &table->lanes[i])) return 0;
    return 1;
}

/* Returns how many of the steps are in, or NEEDS_CAST, or -2 with an exception set. */
static int64_t add_steps(Loans *loans, Table *table, PyObject *const *args) {
    int64_t steps = PyLong_AsLongLong(args[3]), index = PyLong_AsLongLong(args[6]), env = 0, first = 0, *ids = NULL;
    const int64_t *envs = NULL, *firsts = NULL;
    if (steps < 0) {
        env = PyLong_AsLongLong(args[4]), first = PyLong_AsLongLong(args[5]);
    } else {
        Py_buffer *e = borrow(loans, args[4], PyBUF_SIMPLE), *f, *out;
        if (!e || !(f = borrow(loans, args[5], PyBUF_SIMPLE)) || !(out = borrow(loans, args[7], PyBUF_WRITABLE))) return -2;
        if (e->len != steps * 8 || f->len != steps * 8 || out->len != steps * 8) return misuse("batch"), -2;
        envs = e->buf, firsts = f->buf, ids = out->buf;
    }
    if (PyErr_Occurred()) return -2;
    int has_next = 0;
    for (int64_t i = 0; i < table->slot_count; i++) {
        if (!accept_value(loans, &table->slots[i], PyList_GetItem(args[2], i), steps, &table->values[i])) return NEEDS_CAST;
        has_next |= table->slots[i].role == NEXT_OBS;
    }
    for (; index < (steps < 0 ? 1 : steps); index++) {
        if (envs) env = envs[index], first = firsts[index];
        if (env >= 0 && !has_room(table, env)) break;
        int64_t id = env < 0 ? -1 : add_step(table, index, env, (int)first, has_next);
        if (ids) ids[index] = id;
    }
    for (int64_t i = 0; i < table->lane_count; i++) table->lanes[i].numbers[HEAD] = table->lanes[i].heap.head;
    return index;
}

/* append(appender, lanes, values, steps or -1, envs, firsts, begin, ids) */
PyObject *append(PyObject *module, PyObject *const *args, Py_ssize_t arity) {
    (void)module;
    if (arity != 8 || !PyList_Check(args[1]) || !PyList_Check(args[2])) return misuse("call of append");
    Table table = {.lane_count = PyList_Size(args[1]), .slot_count = PyList_Size(args[2])};
    Loans loans;
    if (!loans_open(&loans, 7 + table.slot_count + (LOANS_PER_HEAP + 3) * table.lane_count)) return NULL;
    table.lanes = PyMem_Calloc(table.lane_count + 1, sizeof(Lane));
    table.values = PyMem_Calloc(table.slot_count, sizeof(Value));
    int64_t done = -2;
    if (!table.lanes || !table.values) PyErr_NoMemory();
    else if (borrow_table(&loans, args[0], args[1], &table)) done = add_steps(&loans, &table, args);
    PyMem_Free(table.lanes);
    PyMem_Free(table.values);
    loans_close(&loans);
    return done == -2 ? NULL : PyLong_FromLongLong(done);
}
