/* Copies some columns out of the rows of a ring, for a batch. */
#include "core.h"

#include <stdatomic.h>

#define AT_ONCE 256 /* rows, which then stay in the cache for all of their columns */
#define ROWS_PER_THREAD 4096

typedef struct { const Table *table; const int64_t *ids; const Column *columns; int64_t count, column_count; atomic_llong next; } Taking;

static void take_rows(void *argument) {
    Taking *job = argument;
    const Table *table = job->table;
    const int64_t *ids = job->ids;
    const uint8_t *rows[AT_ONCE];
    for (int64_t first; (first = atomic_fetch_add(&job->next, AT_ONCE)) < job->count;) {
        int64_t some = LEAST(AT_ONCE, job->count - first);
        for (int64_t i = 0; i < some; i++) {
            if (!(rows[i] = ids[first + i] < 0 ? NULL : table->rows + ids[first + i] % table->slots * table->row_size)) continue;
            __builtin_prefetch(rows[i]);
            __builtin_prefetch(rows[i] + table->row_size - 1);
        }
        for (const Column *column = job->columns; column < job->columns + job->column_count; column++) {
            const int64_t size = column->size, offset = column->offset;
            uint8_t *to = (uint8_t *)column->memory + first * size;
            for (int64_t i = 0; i < some; i++, to += size) {
                if (rows[i]) copy_value(to, rows[i] + offset, size);
                else memset(to, 0, size);
            }
        }
    }
}

void take(const Table *table, const int64_t *ids, int64_t count, const Column *columns, int64_t column_count, int64_t threads) {
    pool_run(take_rows, &(Taking){table, ids, columns, count, column_count, 0}, (int)LEAST(threads, count / ROWS_PER_THREAD));
}
