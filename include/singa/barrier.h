/* A barrier between processes, in shared memory that starts as zeros. */
#include <limits.h>
#include <stdatomic.h>
#include <time.h>
#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

typedef struct {
  _Alignas(64) atomic_uint arrived;
  _Alignas(64) atomic_uint generation;
  atomic_uint sleepers;
} singa_barrier;

/* Returns the ticket to wait with. */
static unsigned singa_barrier_arrive(singa_barrier *barrier, unsigned parties) {
  unsigned ticket = atomic_load(&barrier->generation);
  if (atomic_fetch_add(&barrier->arrived, 1) + 1 == parties) {
    atomic_store(&barrier->arrived, 0);
    atomic_fetch_add(&barrier->generation, 1);
#ifdef __linux__
    if (atomic_load(&barrier->sleepers))
      syscall(SYS_futex, &barrier->generation, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
#endif
  }
  return ticket;
}

/* Whether all arrive within some microseconds. */
static int singa_barrier_spin(singa_barrier *barrier, unsigned ticket) {
  for (int spin = 0; spin < 1000; spin++) {
    if (atomic_load(&barrier->generation) != ticket) return 1;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  return 0;
}

/* Whether all have arrived. Waking is slow, so it spins for some milliseconds while `*idle` says
 * that nothing else needs this core. Then it sleeps for up to 50 ms. */
static int singa_barrier_wait(singa_barrier *barrier, unsigned ticket,
                              const volatile unsigned char *idle) {
  for (int spins = 0; spins == 0 || (*idle && spins < 200); spins++)
    if (singa_barrier_spin(barrier, ticket)) return 1;
#ifdef __linux__
  struct timespec limit = {0, 50 * 1000 * 1000};
  atomic_fetch_add(&barrier->sleepers, 1);
  syscall(SYS_futex, &barrier->generation, FUTEX_WAIT, ticket, &limit, NULL, 0);
  atomic_fetch_sub(&barrier->sleepers, 1);
#else
  struct timespec nap = {0, 50 * 1000};
  for (int naps = 0; naps < 1000 && atomic_load(&barrier->generation) == ticket; naps++)
    nanosleep(&nap, NULL);
#endif
  return atomic_load(&barrier->generation) != ticket;
}
