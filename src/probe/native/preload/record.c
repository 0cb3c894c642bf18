// What happens around a probed call: reading its ids, and writing its record.
//
// This runs inside the engine's own calls. It takes no lock, allocates nothing, leaves errno as it was, and follows
// no pointer that the kernel has not found readable.
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "preload.h"

enum { MOST_RUNS = 256, LONGEST_ID = 256, SMALLEST_PAGE = 4096 };

struct site sites[MOST_SITES];

static __thread struct call *innermost;
static __thread uint32_t thread_id;
static __thread uintptr_t readable_page;

// The next batch, as runs of tokens for one slot.
static __thread struct {
    int count;
    struct key runs[MOST_RUNS];
} batch;

// The head of the HTTP request that this thread is reading, which may come in pieces.
static __thread struct {
    enum { OUTSIDE, IN_NAME, IN_ID, IN_OTHER_LINE } state;
    int matched, length;
    char id[LONGEST_ID];
} head;

int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// rt_sigprocmask copies eight bytes in before it rejects a bad `how`, so it tests an address and changes nothing.
static bool readable(uintptr_t address, size_t size) {
    uintptr_t page = address / SMALLEST_PAGE;
    if (page == 0 || address % size) return false;
    if (page == readable_page) return true;
    if (syscall(SYS_rt_sigprocmask, ~0, address & ~(uintptr_t)7, NULL, 8) != -1 || errno != EINVAL) return false;
    readable_page = page;
    return true;
}

static uintptr_t load_pointer(uintptr_t address) { return readable(address, 8) ? *(const uintptr_t *)address : 0; }

static int64_t load_int(uintptr_t address) { return readable(address, 4) ? *(const int32_t *)address : UNKNOWN; }

static int64_t follow(const struct operand *operand, uint64_t word) {
    if (operand->steps == 0) return (int32_t)word;
    for (int step = 0; step < operand->steps - 1 && word; step++) word = load_pointer(word + operand->offsets[step]);
    return word ? load_int(word + operand->offsets[operand->steps - 1]) : UNKNOWN;
}

static int64_t from_arguments(const struct operand *operand, const struct call *call) {
    if (operand->base == NOWHERE || operand->base == RESULT) return UNKNOWN;
    return follow(operand, call->arguments[operand->base]);
}

static void from_result(const struct operand *operand, uint64_t result, int64_t *number) {
    if (operand->base == RESULT) *number = follow(operand, result);
}

static void add_token(int32_t slot) {
    for (int run = batch.count - 1; run >= 0; run--) {
        if (batch.runs[run].number == slot) {
            batch.runs[run].tokens++;
            return;
        }
    }
    if (batch.count == MOST_RUNS) return;
    batch.runs[batch.count++] = (struct key){.kind = SLOT, .number = slot, .tokens = 1, .position = -1};
}

// Only the first token of a run has its position read.
static void place_token(uintptr_t position) {
    if (batch.count == 0) return;
    struct key *run = &batch.runs[batch.count - 1];
    if (run->tokens != 1 || run->position >= 0) return;
    int64_t read = load_int(position);
    if (read != UNKNOWN) run->position = (int32_t)read;
}

// `struct llama_batch`, passed by value: on the stack on x86-64, through a pointer on Arm.
static void read_batch_struct(const struct call *call) {
    enum { POSITIONS = 24, SEQUENCES = 40, MOST_TOKENS = 1 << 20 };
    uintptr_t fields = call->stack_arguments ? (uintptr_t)call->stack_arguments : call->arguments[1];
    int64_t tokens = load_int(fields);
    uintptr_t positions = load_pointer(fields + POSITIONS), sequences = load_pointer(fields + SEQUENCES);
    batch.count = 0;
    if (!positions || !sequences || tokens > MOST_TOKENS) return;
    for (int64_t token = 0; token < tokens; token++) {
        int64_t slot = load_int(load_pointer(sequences + 8 * token));
        if (slot == UNKNOWN) {
            batch.count = 0;
            return;
        }
        add_token((int32_t)slot);
        place_token(positions + 4 * token);
    }
}

static bool starts_request(const char *bytes, int64_t count) {
    int at = 0;
    while (at < count && at < 8 && bytes[at] >= 'A' && bytes[at] <= 'Z') at++;
    return at >= 3 && at + 1 < count && bytes[at] == ' ' && bytes[at + 1] == '/';
}

// Keeps the value of X-Request-Id and nothing else. Returns whether the head ended in these bytes.
static bool read_head(const char *bytes, int64_t count) {
    static const char name[] = "x-request-id:";
    if (starts_request(bytes, count) && (head.state == OUTSIDE || head.state == IN_OTHER_LINE)) {
        head.state = IN_OTHER_LINE;
        head.length = 0;
    }
    for (int64_t at = 0; at < count && head.state != OUTSIDE; at++) {
        char byte = bytes[at];
        if (byte == '\r') continue;
        if (byte == '\n') {
            head.state = head.state == IN_NAME && head.matched == 0 ? OUTSIDE : IN_NAME;
            head.matched = 0;
            if (head.state == OUTSIDE) return true;
        } else if (head.state == IN_ID) {
            if (head.length < LONGEST_ID) head.id[head.length++] = byte;
        } else if (head.state == IN_NAME) {
            if ((byte | 0x20) != name[head.matched++]) head.state = IN_OTHER_LINE;
            else if (!name[head.matched]) head.state = head.length ? IN_OTHER_LINE : IN_ID;
        }
    }
    return false;
}

// A request's key comes last, since its text follows it.
static void write_record(const struct call *call, int64_t end, const struct key *keys, int count) {
    int text_length = count ? keys[count - 1].text_length : 0;
    uint64_t stamp;
    struct record *record = ring_reserve(count * sizeof *keys + text_length, &stamp);
    if (!record) return;
    if (!thread_id) thread_id = (uint32_t)syscall(SYS_gettid);
    record->start = call->start;
    record->end = end;
    record->value = call->value;
    record->tid = thread_id;
    record->site = (uint16_t)(call->site - sites);
    record->flags = 0;
    record->keys = (uint32_t)count;
    struct key *copies = (struct key *)(record + 1);
    for (int key = 0; key < count; key++) copies[key] = keys[key];
    for (int at = 0; at < text_length; at++) ((char *)(copies + count))[at] = head.id[at];
    __atomic_store_n(&record->stamp, stamp, __ATOMIC_RELEASE);
}

static struct key numbered(enum key_kind kind, int64_t number) {
    return (struct key){.kind = kind, .number = (int32_t)number, .tokens = -1, .position = -1};
}

static void write_plain(const struct call *call, int64_t end) {
    struct key keys[2];
    int count = 0;
    if (call->task != UNKNOWN) keys[count++] = numbered(TASK, call->task);
    if (call->slot != UNKNOWN) keys[count++] = numbered(SLOT, call->slot);
    write_record(call, end, keys, count);
}

static void write_read(const struct call *call, int64_t end, int64_t count) {
    const char *bytes = (const char *)call->arguments[1];
    if (count <= 0 || !readable((uintptr_t)bytes, 1) || !readable((uintptr_t)bytes + count - 1, 1)) return;
    if (!read_head(bytes, count)) return;
    struct key keys[] = {numbered(SOCKET, (int32_t)call->arguments[0]), numbered(REQUEST, 0)};
    keys[1].text_length = (uint16_t)head.length;
    write_record(call, end, keys, 2);
}

static bool runs_batch(const struct site *site) {
    return site->action == RUN_BATCH_STRUCT || site->action == RUN_BUILT_BATCH;
}

// Those that only help to read a batch or to time its operators leave no record.
static bool is_recorded(const struct site *site) { return site->action < CLEAR_BATCH; }

void call_enter(struct call *call, const struct site *site, const uint64_t *arguments, const void *stack_arguments) {
    int saved_errno = errno;
    readable_page = 0;
    call->outer = innermost;
    innermost = call;
    call->site = site;
    call->stack_arguments = stack_arguments;
    for (int at = 0; at < 6; at++) call->arguments[at] = arguments[at];
    call->task = from_arguments(&site->task, call);
    call->slot = from_arguments(&site->slot, call);
    call->value = from_arguments(&site->value, call);
    if (site->action == RUN_BATCH_STRUCT) read_batch_struct(call);
    if (site->action == CLEAR_BATCH) batch.count = 0;
    if (site->action == ADD_TO_BATCH && call->slot != UNKNOWN) add_token((int32_t)call->slot);
    if (site->action == SET_POSITION) place_token(arguments[2]);
    if (is_recorded(site)) call->start = now();
    if (runs_batch(site)) step_enter(call, batch.runs, batch.count);
    if (site->action == COMPUTE_GRAPH) graph_enter((void *)arguments[0]);
    errno = saved_errno;
}

void call_leave(struct call *call, uint64_t result) {
    const struct site *site = call->site;
    innermost = call->outer;
    if (site->action == COMPUTE_GRAPH) graph_leave((void *)call->arguments[0]);
    if (!is_recorded(site)) return;
    int saved_errno = errno;
    int64_t end = now();
    readable_page = 0;
    from_result(&site->task, result, &call->task);
    from_result(&site->slot, result, &call->slot);
    from_result(&site->value, result, &call->value);
    if (site->action == ACCEPT) {
        // The time before it returned was spent waiting for a client.
        struct key socket = numbered(SOCKET, (int32_t)result);
        call->start = end;
        if (socket.number >= 0) write_record(call, end, &socket, 1);
    } else if (site->action == READ_HTTP) {
        write_read(call, end, (int64_t)result);
    } else if (runs_batch(site)) {
        write_record(call, end, batch.runs, batch.count);
        step_leave(call, end);
    } else {
        write_plain(call, end);
    }
    errno = saved_errno;
}

// The wrapper's personality routine: the unwinder calls it as an exception passes, and it lets the exception go on.
int call_unwind(int version, int actions) {
    enum { CLEANUP_PHASE = 2, CONTINUE_UNWIND = 8 };
    (void)version;
    struct call *call = innermost;
    if ((actions & CLEANUP_PHASE) && call) {
        innermost = call->outer;
        if (call->site->action == PLAIN) write_plain(call, now());
        if (call->site->action == COMPUTE_GRAPH) graph_leave((void *)call->arguments[0]);
        if (runs_batch(call->site)) step_leave(call, now());
    }
    return CONTINUE_UNWIND;
}
