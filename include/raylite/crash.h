/* The report that a daemon writes to its log as it dies of a signal. */
#ifndef RAYLITE_CRASH_H
#define RAYLITE_CRASH_H

#include "raylite/trail.h"

typedef struct {
    const char *heading;     /* names the process */
    const char *log_path;    /* opened at the crash, since a log is rotated */
    const char *core_folder; /* becomes the working directory, where a plain core_pattern points */
    int python_signal;       /* its handler writes the Python stacks to descriptor 2 */
    const rl_trail *trail;
} rl_crash_settings;

/* Call it once, on the main thread. What the settings point to must last. A forked child gets the
 * earlier handlers back. Returns 0 or a negated errno. */
int rl_catch_crashes(rl_crash_settings settings);

void rl_write_events(const rl_trail *trail, int fd);

#endif
