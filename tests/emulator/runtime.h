// What a translated kernel and the runtime share. It includes nothing, so as to compile quickly.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef float f32;
typedef double f64;

typedef union {
    u8 u8; u16 u16; u32 u32; u64 u64;
    s8 s8; s16 s16; s32 s32; s64 s64;
    f32 f32; f64 f64;
} Register;

// PTX's state spaces. A generic address names its space in its top four bits.
enum { GLOBAL, SHARED, LOCAL, GENERIC };
#define WINDOW(space) ((u64)(space) << 60)
enum { SHARED_START = 1024, FINISHED = -1 };

typedef struct Thread {
    Register *registers;
    char *local, *parameters;
    u32 tid_x, ntid_x, ctaid_x, ctaid_y, nctaid_x, nctaid_y, dynamic_smem_size;
    int barrier;  // the PTX line of the barrier that it waits at, or 0 before it starts
    int vote;     // what it brings to a barrier, and afterwards the OR over its block
    // Checks an access, and returns its place in the host's memory.
    void *(*locate)(struct Thread *, int space, u64 address, int size, int is_write, int line);
} Thread;

// Runs a thread up to its next barrier. Returns the PTX line of that barrier, or FINISHED.
typedef int Kernel(Thread *);
