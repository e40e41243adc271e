/* The daemon's last events, in a ring that a signal handler or a debugger can read directly. */
#ifndef RAYLITE_TRAIL_H
#define RAYLITE_TRAIL_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "raylite/frames.h"

#define RL_TRAIL_EVENTS 128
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
    rl_event events[RL_TRAIL_EVENTS];
} rl_trail;

static inline rl_event *rl_note(rl_trail *trail, uint32_t kind, uint32_t who) {
    rl_event *event = &trail->events[trail->count++ % RL_TRAIL_EVENTS];
    event->at_ns = trail->now_ns;
    event->who = who;
    event->kind = kind;
    return event;
}

static inline void rl_note_frame(rl_trail *trail, const rl_frame *frame, uint32_t pid) {
    rl_event *event = rl_note(trail, frame->kind, pid);
    int is_request = frame->kind >= RL_FETCH && frame->kind <= RL_YIELD;
    size_t offset = is_request ? offsetof(rl_request, id) : offsetof(rl_subject, id);
    if (frame->size >= offset + sizeof(rl_id))
        memcpy(&event->subject.id, (const char *)frame + offset, sizeof(rl_id));
}

static inline void rl_describe_last(rl_trail *trail, const char *text) {
    char *target = trail->events[(trail->count - 1) % RL_TRAIL_EVENTS].subject.text;
    size_t size = strnlen(text, RL_EVENT_TEXT_BYTES);
    memcpy(target, text, size + (size < RL_EVENT_TEXT_BYTES));
}

#endif
