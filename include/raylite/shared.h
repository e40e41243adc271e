/* The layout of the memory that clients share with their daemon, and the atomics used on it.
 *
 * Every shared word is 32 bits wide. Words with different writers sit on different cache lines.
 * Wherever one side publishes and then checks whether the other sleeps, both sides put
 * rl_fence() between their write and their read: release and acquire alone lose wake-ups.
 */
#ifndef RAYLITE_SHARED_H
#define RAYLITE_SHARED_H

#include <stdint.h>

#define RL_RING_BYTES (128 * 1024)
#define RL_LABEL_BYTES 192
#define RL_BOARD_SLOTS 32768

/* A single-producer byte pipe. The writer advances `tail`, and the reader `head`. Both count all
 * the bytes so far, and wrap at 2^32. */
typedef struct {
    uint32_t tail;
    uint32_t tail_padding[15];
    uint32_t head;
    uint32_t writer_waiting; /* the writer has a backlog, and wants waking when there is room */
    uint32_t head_padding[14];
} rl_ring;

typedef struct {
    rl_ring up;   /* to the daemon */
    rl_ring down; /* to the client */
    uint32_t bell;      /* the futex on which the client's leading thread sleeps */
    uint32_t sleeping;  /* a thread sleeps on `bell`, so the daemon must wake it */
    uint32_t listening; /* the daemon must wake the service thread at the next frame */
    uint32_t must_wait; /* the client must ask for room before it sends another value or task */
    uint32_t bell_padding[12];
    uint32_t ticket; /* the ticket of the next task that the worker may claim */
    uint32_t ticket_padding[15];
    char label[RL_LABEL_BYTES]; /* what the worker runs, for the prefix of its output */
    char up_bytes[RL_RING_BYTES];
    char down_bytes[RL_RING_BYTES];
} rl_channel;

/* One for each daemon: which clients' rings need a visit, and whether the daemon sleeps. */
typedef struct {
    /* 0 while the daemon is awake, else a number that differs for each sleep. A client wakes the
     * daemon once for each number and never writes this word, so a client that stops half-way
     * cannot keep the others from waking it. An odd number marks a doze: a sleep that a timer ends
     * within 1 ms. */
    uint32_t sleep_number;
    uint32_t heartbeat; /* rises twice a second, for as long as the daemon's loop runs */
    uint32_t sleep_padding[14];
    uint32_t flags[RL_BOARD_SLOTS / 32];
} rl_board;

_Static_assert(sizeof(rl_ring) == 128, "rl_ring");
_Static_assert(sizeof(rl_channel) == 576 + 2 * RL_RING_BYTES, "rl_channel");
_Static_assert(sizeof(rl_board) == 64 + RL_BOARD_SLOTS / 8, "rl_board");
_Static_assert((RL_RING_BYTES & (RL_RING_BYTES - 1)) == 0, "a ring's size divides 2^32");

static inline uint32_t rl_load(const uint32_t *word) {
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static inline void rl_store(uint32_t *word, uint32_t value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static inline uint32_t rl_swap(uint32_t *word, uint32_t value) {
    return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST);
}

static inline int rl_compare_and_swap(uint32_t *word, uint32_t expected, uint32_t value) {
    return __atomic_compare_exchange_n(word, &expected, value, 0, __ATOMIC_SEQ_CST,
                                       __ATOMIC_SEQ_CST);
}

static inline void rl_set_bits(uint32_t *word, uint32_t bits) {
    __atomic_fetch_or(word, bits, __ATOMIC_SEQ_CST);
}

static inline void rl_fence(void) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

static inline int rl_lowest_bit(uint32_t bits) { return __builtin_ctz(bits); }

#endif
