/* Catches SIGBUS while the kernel reads mapped files. The handler is in place only during a call, so it does not
 * compete with those of faulthandler or PyTorch. */
#include "core.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static _Thread_local sigjmp_buf *volatile escape;
static struct sigaction previous;
static int calls;

static void on_fault(int number) {
    if (escape) siglongjmp(*escape, 1);
    sigaction(number, &previous, NULL); /* someone else's fault */
    raise(number);
}

void guard_arm(void) {
    if (calls++) return;
    struct sigaction action = {.sa_handler = on_fault, .sa_flags = SA_NODEFER};
    sigemptyset(&action.sa_mask);
    sigaction(SIGBUS, &action, &previous);
}

void guard_disarm(void) {
    if (!--calls) sigaction(SIGBUS, &previous, NULL);
}

/* A forked child has none of the threads that were in a call. */
static void forget_calls(void) {
    while (calls) guard_disarm();
}

void guard_init(void) { pthread_atfork(NULL, NULL, forget_calls); }

int guarded(void (*work)(void *), void *argument) {
    sigjmp_buf here;
    if (sigsetjmp(here, 0)) {
        escape = NULL;
        return 0;
    }
    escape = &here;
    work(argument);
    escape = NULL;
    return 1;
}
