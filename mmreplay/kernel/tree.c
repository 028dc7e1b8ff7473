/* The sum tree's two loops. They add in the same order as reference.py, so both give the same bits. */
#include "core.h"

void tree_set(double *nodes, const int64_t *levels, int64_t depth, const int64_t *slots, const double *values, int64_t n) {
    for (int64_t i = 0; i < n; i++) nodes[slots[i]] = values[i];
    for (int64_t level = 1; level < depth; level++)
        for (int64_t parents = (levels[level] - levels[level - 1]) / 8, i = 0, previous = -1; i < LEAST(n, parents); i++) {
            int64_t parent = parents <= n ? i : slots[i] >> (3 * level); /* Near the top, it is quicker to add up all. */
            if (parent == previous) continue;
            const double *children = nodes + levels[level - 1] + 8 * parent;
            double sum = 0;
            for (int child = 0; child < 8; child++) sum += children[child];
            nodes[levels[level] + parent] = sum;
            previous = parent;
        }
}

/* Goes down from the nodes in `slots`, on the last of the levels. Each must be above zero. */
void tree_find(const double *nodes, const int64_t *levels, int64_t depth, double *targets, int64_t *slots, int64_t n) {
    for (int64_t level = depth - 2; level >= 0; level--)
        for (int64_t i = 0; i < n; i++) {
            const double *children = nodes + levels[level] + 8 * slots[i];
            double before[9] = {0};
            int chosen = 0;
            for (int child = 0; child < 8; child++) {
                before[child + 1] = before[child] + children[child];
                chosen += before[child + 1] <= targets[i];
            }
            if (UNLIKELY(chosen == 8)) /* rounding carried the target past the last child that has any mass */
                for (chosen = 7; chosen && children[chosen] == 0;) chosen--;
            targets[i] -= before[chosen];
            slots[i] = 8 * slots[i] + chosen;
            if (level) __builtin_prefetch(nodes + levels[level - 1] + 8 * slots[i]);
        }
}
