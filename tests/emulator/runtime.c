// Runs a launch one thread at a time, and stops at anything that a card could get wrong.
//
// An *epoch* is the time from one barrier of a block to its next. Only a barrier orders two
// threads, and nothing orders two blocks. So two accesses to one place race if either is a write,
// and they come from different blocks, or from different threads in one epoch.

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

enum { GRAIN = 2, SEVERAL = 0xFFFF, POISON = 0xA5 };

// The accesses to GRAIN bytes so far. Epochs start at 1, so 0 means never.
typedef struct {
    u32 written, first_read, last_read;
    u16 writer, reader;
} History;

typedef struct {
    u64 low, high;
    char *host;
    History *history;
} Region;

static Region shared, *arrays;
static u32 n_arrays, local_bytes, epoch, first_epoch_of_block;
static char message[200];
static jmp_buf failed;

static void fail(Thread *thread, const char *fault, int line) {
    snprintf(message, sizeof message, "%s: PTX line %d, thread %u of block (%u, %u)", fault, line,
             thread->tid_x, thread->ctaid_x, thread->ctaid_y);
    longjmp(failed, 1);
}

static int is_from_earlier_block(u32 time) { return time && time < first_epoch_of_block; }

// Adds an access to a history. Returns its fault, if it has one.
static const char *record(History *past, int space, u32 thread, int is_write) {
    if (space == SHARED && !is_write && past->written < first_epoch_of_block)
        return "shared memory is read before it is written";
    if (space == GLOBAL && (is_from_earlier_block(past->written) ||
                            (is_write && is_from_earlier_block(past->first_read))))
        return "race between blocks";
    if (past->written == epoch && past->writer != thread) return "race with a write";
    int has_other_reader = past->last_read == epoch && past->reader != thread;
    if (is_write) {
        past->written = epoch;
        past->writer = thread;
        return has_other_reader ? "race with a read" : NULL;
    }
    if (!past->first_read) past->first_read = epoch;
    past->last_read = epoch;
    past->reader = has_other_reader ? SEVERAL : thread;
    return NULL;
}

static int holds(Region *region, u64 address, int size) {
    return region->low <= address && address < region->high && size <= region->high - address;
}

static void *locate(Thread *thread, int space, u64 address, int size, int is_write, int line) {
    if (space == GENERIC) {
        space = address >> 60 < GENERIC ? address >> 60 : GLOBAL;
        address -= WINDOW(space);
    }
    if (address & (size - 1)) fail(thread, "misaligned access", line);
    if (space == LOCAL) {
        if (address >= local_bytes || size > local_bytes - address)
            fail(thread, "access outside local memory", line);
        return thread->local + address;
    }
    Region *region = &shared;
    if (space == SHARED) {
        address = (u32)address;
        if (!holds(region, address, size)) fail(thread, "access outside shared memory", line);
    } else {
        region = arrays;
        while (region < arrays + n_arrays && !holds(region, address, size)) region++;
        if (region == arrays + n_arrays) fail(thread, "access outside every array", line);
    }
    u64 offset = address - region->low;
    for (int byte = 0; byte < size; byte += GRAIN) {
        History *past = region->history + (offset + byte) / GRAIN;
        const char *fault = record(past, space, thread->tid_x, is_write);
        if (fault) fail(thread, fault, line);
    }
    return region->host + offset;
}

static void run_block(Kernel *kernel, Thread *threads, u32 n_threads) {
    first_epoch_of_block = epoch + 1;
    while (threads[0].barrier != FINISHED) {
        int any_vote = 0;
        epoch++;
        for (Thread *thread = threads; thread < threads + n_threads; thread++) {
            thread->barrier = kernel(thread);
            any_vote |= thread->vote;
            if (thread->barrier != threads[0].barrier)
                fail(thread, "threads meet different barriers", thread->barrier);
        }
        for (u32 at = 0; at < n_threads; at++) threads[at].vote = any_vote;
    }
}

static Region new_region(u64 low, u64 high, char *host) {
    return (Region){low, high, host, calloc((high - low) / GRAIN + 1, sizeof(History))};
}

// `bounds` holds the low and high address of each array that the kernel may touch.
// Returns the first fault, or an empty string.
const char *launch(Kernel *kernel, u32 n_registers, u32 n_local_bytes, u32 grid_x, u32 grid_y,
                   u32 n_threads, u32 shared_bytes, char *parameters, u64 *bounds, u32 n_bounds) {
    // Each thread has its registers, then its local memory. Neither starts with usable values.
    size_t own = n_registers + n_local_bytes / sizeof(Register) + 1;
    Register *memory = malloc(n_threads * own * sizeof(Register));
    memset(memory, POISON, n_threads * own * sizeof(Register));
    Thread *threads = malloc(n_threads * sizeof(Thread));
    shared = new_region(SHARED_START, SHARED_START + shared_bytes, malloc(shared_bytes));
    arrays = malloc(n_bounds * sizeof(Region));
    for (n_arrays = 0; n_arrays < n_bounds; n_arrays++, bounds += 2)
        arrays[n_arrays] = new_region(bounds[0], bounds[1], (char *)bounds[0]);
    local_bytes = n_local_bytes;
    epoch = message[0] = 0;

    if (!setjmp(failed)) {
        for (u64 block = 0; block < (u64)grid_x * grid_y; block++) {
            for (u32 at = 0; at < n_threads; at++) {
                threads[at] = (Thread){
                    .registers = memory + at * own,
                    .local = (char *)(memory + at * own + n_registers),
                    .parameters = parameters,
                    .tid_x = at,
                    .ntid_x = n_threads,
                    .ctaid_x = block % grid_x,
                    .ctaid_y = block / grid_x,
                    .nctaid_x = grid_x,
                    .nctaid_y = grid_y,
                    .dynamic_smem_size = shared_bytes,
                    .locate = locate,
                };
            }
            run_block(kernel, threads, n_threads);
        }
    }
    while (n_arrays) free(arrays[--n_arrays].history);
    free(arrays), free(shared.history), free(shared.host), free(threads), free(memory);
    return message;
}
