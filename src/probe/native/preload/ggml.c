// Times each node of the graphs that a sampled step computes, through the evaluation callback of ggml's scheduler.
//
// It only copies names and sizes. They are interpreted by ggml.rs, which also describes the file.
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "preload.h"

enum { DIMENSIONS = 4, SOURCES = 4, MOST_BUFFERED_NODES = 4096 };

// `struct ggml_tensor`, as far as it is read. `has_known_layout` checks it before anything is read through it.
struct tensor {
    int32_t type;
    void *buffer;
    int64_t elements[DIMENSIONS];
    uint64_t strides[DIMENSIONS];
    int32_t op, parameters[16], flags;
    const struct tensor *sources[10];
    void *view_source;
    uint64_t view_offset;
    void *data;
    char name[64];
};

struct node {
    int64_t start, end, graph;
    char op[24], name[64], source_name[64];
    struct shape {
        int64_t elements[DIMENSIONS], bytes;
    } result, sources[SOURCES];
};

typedef bool (*eval_callback)(const struct tensor *tensor, bool ask, void *data);

// In the order of `GGML_FUNCTIONS` in plan.rs.
static union {
    void *addresses[GGML_FUNCTIONS];
    struct {
        void (*set_eval_callback)(void *scheduler, eval_callback callback, void *data);
        const char *(*op_desc)(const struct tensor *tensor);
        const char *(*get_name)(const struct tensor *tensor);
        int64_t (*nelements)(const struct tensor *tensor);
        size_t (*type_size)(int type);
        int64_t (*blck_size)(int type);
    };
} ggml;

static char nodes_path[PATH_MAX];

// A second thread that runs a model at the same time is left alone.
static bool is_taken;
static __thread const struct call *step_call;

static struct {
    // Open while a step is sampled.
    int file, buffered;
    int64_t graph, node_start, overhead;
    struct node nodes[MOST_BUFFERED_NODES];
} sample = {.file = -1};

void ggml_bind(unsigned function, void *address, const char *symbol) {
    if (function >= GGML_FUNCTIONS) return;
    ggml.addresses[function] = address ? address : dlsym(RTLD_DEFAULT, symbol);
}

void ggml_open(const char *folder) {
    for (int function = 0; function < GGML_FUNCTIONS; function++) {
        if (!ggml.addresses[function]) return;
    }
    snprintf(nodes_path, sizeof nodes_path, "%s/%d.ggml", folder, (int)getpid());
    sampler_open(folder);
}

// A step that was not written whole is not read, so a full disk costs only its sample.
static void flush(void) {
    ssize_t size = (ssize_t)(sample.buffered * sizeof *sample.nodes);
    ssize_t written = write(sample.file, sample.nodes, (size_t)size);
    if (written > 0 && written < size) (void)!ftruncate(sample.file, lseek(sample.file, 0, SEEK_END) - written);
    sample.buffered = 0;
}

static struct node *add_node(int64_t start, int64_t end) {
    if (sample.buffered == MOST_BUFFERED_NODES) flush();
    struct node *node = &sample.nodes[sample.buffered++];
    *node = (struct node){.start = start, .end = end, .graph = sample.graph};
    return node;
}

static void copy_text(char *to, size_t room, const char *from) { memcpy(to, from, strnlen(from, room)); }

static int64_t count_elements(const struct tensor *tensor) {
    return tensor->elements[0] * tensor->elements[1] * tensor->elements[2] * tensor->elements[3];
}

static bool has_known_layout(const struct tensor *tensor) {
    return ggml.get_name(tensor) == tensor->name && ggml.nelements(tensor) == count_elements(tensor);
}

// Not `ggml_nbytes`, which for a view of the KV cache counts the gaps between its rows.
static void read_shape(struct shape *shape, const struct tensor *tensor) {
    int64_t block = ggml.blck_size(tensor->type);
    memcpy(shape->elements, tensor->elements, sizeof shape->elements);
    shape->bytes = block > 0 ? count_elements(tensor) / block * (int64_t)ggml.type_size(tensor->type) : 0;
}

static bool computes_nothing(const char *op) {
    static const char *const views[] = {"NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE"};
    for (size_t view = 0; view < sizeof views / sizeof *views; view++) {
        if (strcmp(op, views[view]) == 0) return true;
    }
    return false;
}

// Asked before a node runs whether to stop after it, and called again once the device has finished it.
static bool on_node(const struct tensor *tensor, bool ask, void *data) {
    (void)data;
    const char *op = ggml.op_desc(tensor);
    if (ask) {
        if (computes_nothing(op)) return false;
        sample.node_start = now();
        return true;
    }
    struct node *node = add_node(sample.node_start, now());
    copy_text(node->op, sizeof node->op, op);
    copy_text(node->name, sizeof node->name, ggml.get_name(tensor));
    if (has_known_layout(tensor)) {
        read_shape(&node->result, tensor);
        for (int source = 0; source < SOURCES; source++) {
            if (tensor->sources[source]) read_shape(&node->sources[source], tensor->sources[source]);
        }
        if (tensor->sources[0]) copy_text(node->source_name, sizeof node->source_name, tensor->sources[0]->name);
    }
    sample.overhead += now() - node->end;
    return true;
}

void step_enter(const struct call *call, const struct key *runs, int requests) {
    if (!nodes_path[0]) return;
    for (const struct call *outer = call->outer; outer; outer = outer->outer) {
        if (outer->site->drafts) return;
    }
    if (__atomic_test_and_set(&is_taken, __ATOMIC_ACQUIRE)) return;
    step_call = call;
    if (!sampler_chooses(runs, requests, call->start)) return;
    sample.file = open(nodes_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    sample.graph = sample.overhead = 0;
}

void step_leave(const struct call *call, int64_t end) {
    if (call != step_call) return;
    if (sample.file < 0) {
        sampler_ran_plain(end - call->start);
    } else {
        flush();
        int64_t written = now();
        add_node(call->start, written);
        flush();
        close(sample.file);
        sample.file = -1;
        sampler_ran_sampled(written - call->start, sample.overhead + written - end);
    }
    step_call = NULL;
    __atomic_clear(&is_taken, __ATOMIC_RELEASE);
}

void graph_enter(void *scheduler) {
    if (!step_call || sample.file < 0) return;
    sample.graph++;
    ggml.set_eval_callback(scheduler, on_node, NULL);
}

// llama-server sets no callback of its own.
void graph_leave(void *scheduler) {
    if (step_call && sample.file >= 0) ggml.set_eval_callback(scheduler, NULL, NULL);
}
