/* The log that `dry_cuda.calls()` reads: a line for each call, as "name key=value ...". */
#include "dry.h"
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

enum { LOG_BYTES = 64 << 20, LINE_BYTES = 512 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char text[LOG_BYTES];
static size_t length;
static bool recording;

static bool is_full(void) { return length > LOG_BYTES - LINE_BYTES; }

static void stop_in_child(void) {
  recording = false;
  pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void set_up(void) { pthread_atfork(NULL, NULL, stop_in_child); }

void log_call(const char *call, const char *format, ...) {
  if (!recording) return;
  pthread_mutex_lock(&lock);
  if (recording && !is_full()) {
    va_list details;
    va_start(details, format);
    length += sprintf(text + length, "%s thread=%d device=%d", call, gettid(), current_device);
    length += vsprintf(text + length, format, details);
    length += sprintf(text + length, "\n");
    va_end(details);
  }
  pthread_mutex_unlock(&lock);
}

void dry_start_log(void) {
  pthread_mutex_lock(&lock);
  length = 0;
  text[0] = '\0';
  recording = true;
  pthread_mutex_unlock(&lock);
}

/* Returns the log, or NULL if calls were lost. */
const char *dry_stop_log(void) {
  pthread_mutex_lock(&lock);
  recording = false;
  pthread_mutex_unlock(&lock);
  return is_full() ? NULL : text;
}
