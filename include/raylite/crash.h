/* The report that a daemon writes to its log as it dies of a signal. */
#ifndef RAYLITE_CRASH_H
#define RAYLITE_CRASH_H

#include "raylite/event_log.h"

typedef struct {
    const char *heading;     /* the report's start, which names the process */
    const char *log_path;    /* opened only at the crash, since the log is rotated */
    const char *core_folder; /* made the working directory, for a relative core_pattern */
    int python_signal;       /* a signal whose handler writes the Python stacks to stderr */
    const rl_event_log *event_log;
} rl_crash_settings;

/* Installs the handlers of fatal signals. Call this once, on the main thread. The strings and the
 * event log that `settings` points to must last as long as the process. A forked child gets the
 * earlier handlers back. Returns 0 or a negated errno. */
int rl_catch_crashes(rl_crash_settings settings);

void rl_write_events(const rl_event_log *event_log, int fd);

#endif
