// What the parts of the preloaded library share. It exports nothing, so it is inert in a process that it leaves alone.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOST_SITES 96
#define MOST_STEPS 4
#define GGML_FUNCTIONS 6

// The numbers of `Action` in table.rs.
enum action {
    PLAIN, ACCEPT, READ_HTTP, RUN_BATCH_STRUCT, RUN_BUILT_BATCH, CLEAR_BATCH, ADD_TO_BATCH, SET_POSITION, COMPUTE_GRAPH
};

// Where a number is: in an argument or the result, then behind a pointer for each step.
enum { NOWHERE = -1, RESULT = 6 };
struct operand {
    int base, steps, offsets[MOST_STEPS];
};

// One probed function.
struct site {
    void *original;  // First, where the wrapper's assembly expects it.
    int action;
    struct operand task, slot, value;
    bool drafts;  // The batches inside it are a draft model's.
};
extern struct site sites[MOST_SITES] __attribute__((visibility("hidden")));

// One call in progress. It lives in the wrapper's frame.
struct call {
    struct call *outer;
    const struct site *site;
    uint64_t arguments[6];
    const void *stack_arguments;
    int64_t start, task, slot, value;
};

// The layout of a record and of its keys is described in ring.rs.
#define UNKNOWN INT64_MIN
enum key_kind { REQUEST = 1, TASK, SLOT, SOCKET };
struct key {
    uint8_t kind, phase;
    uint16_t text_length;
    int32_t number, tokens, position;
};
struct record {
    uint64_t stamp, serial;
    int64_t start, end, value;
    uint32_t length, tid;
    uint16_t site, flags;
    uint32_t keys;
};

// ring.c
int ring_claim(const char *folder, uint64_t capacity);
struct record *ring_reserve(size_t key_bytes, uint64_t *stamp);

// record.c
int64_t now(void);
void call_enter(struct call *call, const struct site *site, const uint64_t *arguments, const void *stack_arguments);
void call_leave(struct call *call, uint64_t result);
int call_unwind(int version, int actions);

// sampler.c
void sampler_open(const char *folder);
bool sampler_chooses(const struct key *runs, int requests, int64_t time);
void sampler_ran_plain(int64_t time);
void sampler_ran_sampled(int64_t time, int64_t overhead);

// ggml.c
void ggml_bind(unsigned function, void *address, const char *symbol);
void ggml_open(const char *folder);
void step_enter(const struct call *call, const struct key *runs, int requests);
void step_leave(const struct call *call, int64_t end);
void graph_enter(void *scheduler);
void graph_leave(void *scheduler);

// wrappers.c
void *wrapper_for(int site);
