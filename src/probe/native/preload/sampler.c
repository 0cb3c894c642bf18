// Chooses the steps whose operators are timed. abreast_sampler.py does the same, and docs/operators.md has the rules.
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#include "preload.h"

enum phase { PREFILL, MIXED, DECODE, PHASES };
enum { SIZES = 12 };

// What abreast asks for. Its layout is described in control.rs.
struct control {
    int64_t began;
    double budget;
};

// Steps of one phase and about one size.
struct kind {
    int64_t steps, next_sample, samples;
    // The latest plain one.
    int64_t requests, tokens, time;
};

static int control_file = -1;

static struct pass {
    int64_t began, samples, spent, compared, excess;
    bool has_sampled[PHASES];
    struct kind kinds[PHASES][SIZES][SIZES];
} pass;

static struct {
    struct kind *kind;
    int64_t requests, tokens;
} step;

void sampler_open(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/sampling", folder);
    control_file = open(path, O_RDONLY | O_CLOEXEC);
}

static int size_class(int64_t count, int bits_per_class) {
    int size = 0;
    while ((count >>= bits_per_class) && size < SIZES - 1) size++;
    return size;
}

static bool can_afford(const struct kind *kind, double budget, int64_t time) {
    double credit = budget * (double)(time - pass.began) - (double)pass.spent;
    double cost = (double)pass.spent / (double)pass.samples;
    // A kind that has a sample leaves enough for one that has none.
    return credit >= (kind->samples ? 2 * cost : cost);
}

bool sampler_chooses(const struct key *runs, int requests, int64_t time) {
    struct control control;
    step.kind = NULL;
    if (requests == 0 || pread(control_file, &control, sizeof control, 0) != sizeof control) return false;
    if (!(control.budget > 0)) return false;
    if (control.began != pass.began) pass = (struct pass){.began = control.began};

    int prefilling = 0;
    step.requests = requests;
    step.tokens = 0;
    for (int run = 0; run < requests; run++) {
        step.tokens += runs[run].tokens;
        prefilling += runs[run].tokens > 1;
    }
    enum phase phase = prefilling == 0 ? DECODE : prefilling == requests ? PREFILL : MIXED;
    struct kind *kind = step.kind = &pass.kinds[phase][size_class(requests, 1)][size_class(step.tokens, 2)];
    kind->steps++;
    // The first decode step of a size also builds its graph, which the later ones reuse.
    if (kind->steps < kind->next_sample || (phase == DECODE && kind->steps == 1)) return false;
    if (pass.has_sampled[phase] && !can_afford(kind, control.budget, time)) return false;
    pass.has_sampled[phase] = true;
    pass.samples++;
    kind->samples++;
    kind->next_sample = kind->steps + kind->steps / 2 + 3;
    return true;
}

void sampler_ran_plain(int64_t time) {
    if (!step.kind) return;
    step.kind->requests = step.requests;
    step.kind->tokens = step.tokens;
    step.kind->time = time;
}

// `overhead` is what the probe saw itself take. What it cannot see, such as lost fusion, shows beside a plain step.
void sampler_ran_sampled(int64_t time, int64_t overhead) {
    int64_t excess = pass.compared ? pass.excess / pass.compared : 0;
    if (step.kind->requests == step.requests && step.kind->tokens == step.tokens) {
        excess = time > step.kind->time ? time - step.kind->time : 0;
        pass.excess += excess;
        pass.compared++;
    }
    pass.spent += excess > overhead ? excess : overhead;
}
