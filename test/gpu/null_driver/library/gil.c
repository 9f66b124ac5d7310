/* Tells a test of each call and whether it holds the GIL. -finstrument-functions calls the hook. */
#include "null.h"

enum { MOST_FUNCTIONS = 512 };

int PyGILState_Check(void) __attribute__((weak));

int null_watches_gil;
static void *called[2][MOST_FUNCTIONS]; /* Without the GIL, and with it. */

#define UNWATCHED __attribute__((no_instrument_function))

UNWATCHED void __cyg_profile_func_exit(void *function, void *caller) {}

UNWATCHED void __cyg_profile_func_enter(void *function, void *caller) {
  if (!null_watches_gil) return;
  void **place = called[PyGILState_Check()];
  while (*place != function && !__sync_bool_compare_and_swap(place, NULL, function)) place++;
}

/* NULL after the last. A static function has an empty name. */
UNWATCHED const char *null_called(int with_gil, int number) {
  Dl_info found;
  if (!called[with_gil][number]) return NULL;
  return dladdr(called[with_gil][number], &found) && found.dli_sname ? found.dli_sname : "";
}
