// Runs before the engine's `main`: asks abreast where the probes go in this process, and puts them there.
//
// Asking from inside the process means that the plan is made for the files that were really loaded, whatever script
// or launcher came between. The plan's lines are described in plan.rs.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "preload.h"

enum { MOST_MODULES = 32, JUMP_BYTES = 5, LONGEST_PROLOGUE = 32 };

// The program, then those of its libraries that belong to the engine.
static struct module {
    const char *path;
    uintptr_t base, read_only_start, read_only_end;
} modules[MOST_MODULES];
static int module_count;
static uintptr_t page_size;
static enum { UNPROBED, HOOKED, INTERPOSED } states[MOST_SITES];

static uintptr_t page_of(uintptr_t address) { return address & ~(page_size - 1); }

// `words` are separated by slashes, which no file name holds.
static bool is_named(const char *path, const char *words) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    for (size_t length; (length = strcspn(words, "/")); words += length + (words[length] == '/')) {
        if (memmem(name, strlen(name), words, length)) return true;
    }
    return false;
}

static int list_module(struct dl_phdr_info *info, size_t size, void *words) {
    (void)size;
    if (module_count == MOST_MODULES || (module_count > 0 && !is_named(info->dlpi_name, words))) return 0;
    struct module *module = &modules[module_count++];
    *module = (struct module){.path = info->dlpi_name, .base = info->dlpi_addr};
    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        if (part->p_type != PT_GNU_RELRO) continue;
        module->read_only_start = page_of(module->base + part->p_vaddr);
        module->read_only_end = page_of(module->base + part->p_vaddr + part->p_memsz);
    }
    return 0;
}

static FILE *start_planner(const char *planner, const char *folder, pid_t *child) {
    const char *arguments[MOST_MODULES + 4] = {planner, "--plan-probes", folder};
    for (int at = 0; at < module_count; at++) arguments[3 + at] = modules[at].path;
    // Of the environment it gets only PATH: with LD_PRELOAD it would be probed too.
    char *environment[2] = {NULL};
    for (char **variable = environ; *variable; variable++) {
        if (strncmp(*variable, "PATH=", 5) == 0) environment[0] = *variable;
    }
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return NULL;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    int error = posix_spawn(child, planner, &actions, NULL, (char **)arguments, environment);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    FILE *plan = error ? NULL : fdopen(ends[0], "r");
    if (!plan) close(ends[0]);
    return plan;
}

static bool fits_32_bits(intptr_t distance) { return distance == (int32_t)distance; }

// A free page that a 32-bit jump from the module can reach.
static uint8_t *page_near(uintptr_t function) {
    for (intptr_t step = 1; step < 2048; step++) {
        intptr_t distance = (step % 2 ? -step : step) * (1 << 19);
        void *wanted = (void *)page_of(function + distance);
        void *page = mmap(wanted, page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page == wanted) return page;
        if (page != MAP_FAILED) munmap(page, page_size);
    }
    return NULL;
}

static void write_far_jump(uint8_t *at, const void *target) {
    memcpy(at, "\xff\x25\0\0\0\0", 6);
    memcpy(at + 6, &target, sizeof target);
}

// Moves the function's first instructions to a nearby page and jumps from their place to the wrapper.
// `relative_at` is the offset in them of a 32-bit distance that the move changes, or 0.
static bool hook(int site, uint8_t *function, const uint8_t *prologue, size_t length, size_t relative_at) {
    // The file that was planned for may have been replaced, or a debugger may have patched the code.
    if (length < JUMP_BYTES || memcmp(function, prologue, length)) return false;
    uint8_t *page = page_near((uintptr_t)function);
    if (!page) return false;
    uint8_t *moved = page + 16;
    write_far_jump(page, wrapper_for(site));
    memcpy(moved, prologue, length);
    write_far_jump(moved + length, function + length);
    int32_t distance = 0;
    if (relative_at) memcpy(&distance, moved + relative_at, 4);
    intptr_t corrected = distance + (function - moved);
    if (relative_at) memcpy(moved + relative_at, &corrected, 4);

    void *code = (void *)page_of((uintptr_t)function);
    size_t span = (size_t)(function + JUMP_BYTES - (uint8_t *)code);
    if (!fits_32_bits(corrected) || mprotect(page, page_size, PROT_READ | PROT_EXEC) ||
        mprotect(code, span, PROT_READ | PROT_WRITE | PROT_EXEC)) {
        munmap(page, page_size);
        return false;
    }
    sites[site].original = moved;
    distance = (int32_t)(page - (function + JUMP_BYTES));
    function[0] = 0xe9;
    memcpy(function + 1, &distance, 4);
    mprotect(code, span, PROT_READ | PROT_EXEC);
    return true;
}

// Points one of a module's imports at the wrapper.
static bool interpose(int site, const struct module *module, uintptr_t entry, const char *symbol) {
    void *original = dlsym(RTLD_DEFAULT, symbol), *page = (void *)page_of(entry);
    bool read_only = entry >= module->read_only_start && entry < module->read_only_end;
    if (!original || (read_only && mprotect(page, page_size, PROT_READ | PROT_WRITE))) return false;
    sites[site].original = original;
    *(void **)entry = wrapper_for(site);
    if (read_only) mprotect(page, page_size, PROT_READ);
    return true;
}

static bool read_operand(const char **text, struct operand *operand) {
    int used = 0, *offsets = operand->offsets;
    sscanf(*text, "%d %d %d %d %d %d%n", &operand->base, &operand->steps,
           offsets, offsets + 1, offsets + 2, offsets + 3, &used);
    *text += used;
    return used > 0;
}

static void describe_site(struct site *site, const char *text) {
    int used = 0;
    sscanf(text, "%d%n", &site->action, &used);
    text += used;
    if (!(read_operand(&text, &site->task) && read_operand(&text, &site->slot) && read_operand(&text, &site->value))) {
        site->task.base = site->slot.base = site->value.base = NOWHERE;
    }
}

static void obey(const char *line) {
    char verb[16], word[1024];
    unsigned site, module;
    unsigned long address;
    int used;
    if (sscanf(line, "%15s %u%n", verb, &site, &used) != 2 || site >= MOST_SITES) return;
    line += used;
    if (strcmp(verb, "site") == 0) describe_site(&sites[site], line);
    if (strcmp(verb, "drafts") == 0) sites[site].drafts = true;
    size_t relative_at = 0;
    if (sscanf(line, "%u %lx %1023s %zu", &module, &address, word, &relative_at) < 3) return;
    if (module >= (unsigned)module_count) return;
    if (strcmp(verb, "ggml") == 0) ggml_bind(site, address ? (void *)(modules[module].base + address) : NULL, word);
    if (states[site] == HOOKED) return;
    address += modules[module].base;
    if (strcmp(verb, "hook") == 0) {
        uint8_t prologue[LONGEST_PROLOGUE];
        size_t length = 0;
        while (length < sizeof prologue && sscanf(word + 2 * length, "%2hhx", &prologue[length]) == 1) length++;
        if (hook((int)site, (uint8_t *)address, prologue, length, relative_at)) states[site] = HOOKED;
    } else if (strcmp(verb, "import") == 0) {
        if (interpose((int)site, &modules[module], address, word)) states[site] = INTERPOSED;
    }
}

static void follow_plan(FILE *plan, const char *folder) {
    unsigned long capacity;
    if (fscanf(plan, "ring %lu\n", &capacity) != 1 || capacity == 0) return;
    int notes = ring_claim(folder, capacity);
    char *line = NULL;
    size_t room = 0;
    for (ssize_t length; (length = getline(&line, &room, plan)) > 0;) {
        if (notes < 0 || line[length - 1] != '\n') continue;
        if (line[0] == '{') dprintf(notes, "%s", line);
        else obey(line);
    }
    free(line);
    if (notes >= 0) ggml_open(folder);
    for (int site = 0; site < MOST_SITES; site++) {
        if (states[site] == UNPROBED) continue;
        const char *means = states[site] == HOOKED ? "hooks" : "interposition";
        dprintf(notes, "{\"placed\":{\"site\":%d,\"by\":\"%s\"}}\n", site, means);
    }
}

static void probe_if_engine(const char *folder, const char *planner, char *words) {
    static char program[PATH_MAX];
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) return;
    page_size = (uintptr_t)sysconf(_SC_PAGESIZE);
    dl_iterate_phdr(list_module, words);
    modules[0].path = program;
    if (module_count < 2 && !is_named(program, words)) return;
    pid_t child;
    FILE *plan = start_planner(planner, folder, &child);
    if (!plan) return;
    follow_plan(plan, folder);
    fclose(plan);
    while (waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
}

__attribute__((constructor)) static void start(void) {
    int saved_errno = errno;
    char *folder = secure_getenv("ABREAST_PROBE_FOLDER"), *planner = secure_getenv("ABREAST_PROBE_PLANNER");
    char *words = secure_getenv("ABREAST_PROBE_MODULES");
    if (folder && planner && words) probe_if_engine(folder, planner, words);
    errno = saved_errno;
}
