// The writing side of the event ring: a shared file mapping, so that what was written outlives the process.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include "preload.h"

enum { MOST_PROCESSES = 32, HEADER_BYTES = 64, LONGEST_RECORD = 1 << 18 };
#define STAMP 0xAB5EA57AB5EA57ABull

static struct header {
    char magic[8];
    uint64_t capacity, head, serial, pid;
} *ring;

// A forked child would record under its parent's ids.
static void forget_ring(void) { ring = NULL; }

// Takes an unused number, or else that of a process that has ended. The lock lasts as long as this process.
static int lock_notes(const char *folder, int *number) {
    for (int attempt = 0; attempt < 2 * MOST_PROCESSES; attempt++) {
        char path[PATH_MAX];
        *number = attempt % MOST_PROCESSES;
        snprintf(path, sizeof path, "%s/%d.notes", folder, *number);
        int fresh = attempt < MOST_PROCESSES ? O_CREAT | O_EXCL : 0;
        int file = open(path, O_WRONLY | O_APPEND | O_CLOEXEC | fresh, 0644);
        if (file < 0) continue;
        if (flock(file, LOCK_EX | LOCK_NB) == 0 && ftruncate(file, 0) == 0) return file;
        close(file);
    }
    return -1;
}

static int map_ring(const char *path, uint64_t capacity) {
    unlink(path);
    int file = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (file < 0) return errno;
    size_t size = HEADER_BYTES + capacity + LONGEST_RECORD;
    // Writing to a hole on a full disk would kill the engine with SIGBUS.
    int error = posix_fallocate(file, 0, (off_t)size);
    struct header *header = error ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (header == MAP_FAILED) {
        error = error ? error : errno;
        unlink(path);
    } else {
        *header = (struct header){.capacity = capacity, .pid = (uint64_t)getpid()};
        memcpy(header->magic, "abreast1", sizeof header->magic);
        ring = header;
    }
    close(file);
    return error;
}

// Returns the file for this process's notes, or -1 if it cannot record.
int ring_claim(const char *folder, uint64_t capacity) {
    int number, notes = lock_notes(folder, &number);
    if (notes < 0) return -1;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%d.ring", folder, number);
    int error = map_ring(path, capacity);
    if (error) {
        dprintf(notes, "{\"remark\":\"cannot make the event buffer: %s\"}\n", strerror(error));
        close(notes);
        return -1;
    }
    pthread_atfork(NULL, NULL, forget_ring);
    return notes;
}

// The record counts once the caller has stored `*stamp` in it.
struct record *ring_reserve(size_t key_bytes, uint64_t *stamp) {
    if (!ring) return NULL;
    size_t length = (sizeof(struct record) + key_bytes + 7) & ~(size_t)7;
    uint64_t serial = __atomic_fetch_add(&ring->serial, 1, __ATOMIC_RELAXED);
    if (length > LONGEST_RECORD) return NULL;
    uint64_t position = __atomic_fetch_add(&ring->head, length, __ATOMIC_ACQ_REL);
    struct record *record = (void *)((char *)ring + HEADER_BYTES + position % ring->capacity);
    record->serial = serial;
    record->length = (uint32_t)length;
    *stamp = position ^ STAMP;
    return record;
}
