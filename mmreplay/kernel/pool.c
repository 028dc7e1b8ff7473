/* Helper threads. The caller never waits for a helper to wake, only for those that took part of its work. */
#include "core.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

static pthread_mutex_t mutex;
static pthread_cond_t posted, finished;
static void (*job)(void *);
static void *job_argument;
static int helpers, working, seats, taken; /* `seats`: helpers that may still join. `taken`: a caller owns the pool. */

/* Also runs in a forked child, which has none of the threads. */
static void reset(void) {
    pthread_mutex_init(&mutex, NULL);
    pthread_cond_init(&posted, NULL);
    pthread_cond_init(&finished, NULL);
    helpers = working = seats = taken = 0;
}

void pool_init(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

static void *help(void *unused) {
    (void)unused;
    for (pthread_mutex_lock(&mutex);;) {
        while (!seats) pthread_cond_wait(&posted, &mutex);
        seats--, working++;
        pthread_mutex_unlock(&mutex);
        job(job_argument);
        pthread_mutex_lock(&mutex);
        if (!--working) pthread_cond_signal(&finished);
    }
    return NULL;
}

/* Helpers leave every signal but their own faults to the program's threads. */
static int start_helper(void) {
    sigset_t blocked, before;
    pthread_t thread;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int failed = pthread_create(&thread, NULL, help, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!failed) pthread_detach(thread);
    return !failed;
}

static int usable_cpus(void) {
#ifdef __linux__
    cpu_set_t set;
    if (sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

static int post(void (*work)(void *), void *argument, int wanted) {
    pthread_mutex_lock(&mutex);
    int mine = !taken;
    if (mine) {
        while (helpers < wanted && start_helper()) helpers++;
        taken = 1, job = work, job_argument = argument, seats = LEAST(wanted, helpers);
    }
    pthread_mutex_unlock(&mutex);
    if (mine) pthread_cond_broadcast(&posted);
    return mine;
}

void pool_run(void (*work)(void *), void *argument, int threads) {
    if (threads > 1) {
        int cpus = usable_cpus();
        threads = LEAST(threads, cpus);
    }
    int shared = threads > 1 && post(work, argument, threads - 1);
    work(argument);
    if (!shared) return;
    pthread_mutex_lock(&mutex);
    seats = 0;
    while (working) pthread_cond_wait(&finished, &mutex);
    taken = 0;
    pthread_mutex_unlock(&mutex);
}
