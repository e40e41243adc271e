/* The daemon's last events, in a ring that a signal handler or a debugger can read directly. */
#ifndef RAYLITE_EVENT_LOG_H
#define RAYLITE_EVENT_LOG_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "raylite/frames.h"

#define RL_EVENT_LOG_SIZE 128
#define RL_EVENT_TEXT_BYTES 32

/* An event's kind is a frame's kind from frames.h, or one of these. */
enum {
    RL_MESSAGE = 64, /* a message came from a node */
    RL_STARTED,      /* a worker started */
    RL_EXITED,       /* a worker exited */
    RL_EVENT_KINDS,
};

typedef struct {
    uint64_t at_ns;
    uint32_t who; /* a pid; for RL_MESSAGE, a node's key */
    uint32_t kind;
    union {
        rl_id id;
        char text[RL_EVENT_TEXT_BYTES]; /* unterminated if it is full */
    } subject;
} rl_event;

typedef struct {
    uint64_t count;
    uint64_t now_ns; /* set once a turn, so that noting a frame need not read the clock */
    rl_event events[RL_EVENT_LOG_SIZE];
} rl_event_log;

static inline rl_event *rl_note(rl_event_log *event_log, uint32_t kind, uint32_t who) {
    rl_event *event = &event_log->events[event_log->count++ % RL_EVENT_LOG_SIZE];
    event->at_ns = event_log->now_ns;
    event->who = who;
    event->kind = kind;
    return event;
}

static inline void rl_note_frame(rl_event_log *event_log, const rl_frame *frame, uint32_t pid) {
    rl_event *event = rl_note(event_log, frame->kind, pid);
    int is_request = frame->kind >= RL_FETCH && frame->kind <= RL_YIELD;
    size_t offset = is_request ? offsetof(rl_request, id) : offsetof(rl_subject, id);
    if (frame->size >= offset + sizeof(rl_id))
        memcpy(&event->subject.id, (const char *)frame + offset, sizeof(rl_id));
}

static inline void rl_describe_last(rl_event_log *event_log, const char *text) {
    char *target = event_log->events[(event_log->count - 1) % RL_EVENT_LOG_SIZE].subject.text;
    size_t size = strnlen(text, RL_EVENT_TEXT_BYTES);
    memcpy(target, text, size + (size < RL_EVENT_TEXT_BYTES));
}

#endif
