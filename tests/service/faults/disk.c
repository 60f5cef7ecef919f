// Preloaded into a server, this traces what it does to one folder, and makes those calls fail on demand.
// disk.py sets the controls, and replays the trace to find what a power loss would leave.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

enum kind { CREATE, MKDIR, WRITE, TRUNCATE, ALLOCATE, SYNC, RENAME, UNLINK };

static volatile struct {
    int64_t calls, syncs;                              // Counts.
    int64_t fail_from, fail_until, fail_kinds, error;  // Which calls fail, by number and by kind, and how.
    int64_t capacity, error_when_full;                 // The size of the disk, or 0.
    int64_t sync_microseconds, file_sync_microseconds;  // The second is added for a tensor's file.
} *controls;
static char root[PATH_MAX];
static int trace;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void watch(const char *folder, const char *controls_path, const char *trace_path) {
    trace = open(trace_path, O_WRONLY | O_APPEND | O_CLOEXEC);
    int file = open(controls_path, O_RDWR | O_CLOEXEC);
    controls = mmap(0, sizeof *controls, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    strcpy(root, folder);
}

static int watched(const char *path) {
    size_t length = strlen(root);
    return length && !strncmp(path, root, length) && (!path[length] || path[length] == '/');
}

static int watched_file(int file, char *path) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    ssize_t length = *root ? readlink(link, path, PATH_MAX - 1) : 0;
    path[length < 0 ? 0 : length] = 0;
    return watched(path);
}

static int64_t bytes_under(int parent, const char *name) {
    struct stat status;
    if (fstatat(parent, name, &status, 0)) return 0;
    if (!S_ISDIR(status.st_mode)) return status.st_size;
    DIR *folder = fdopendir(openat(parent, name, O_RDONLY | O_DIRECTORY));
    int64_t total = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        if (*entry->d_name != '.') total += bytes_under(dirfd(folder), entry->d_name);
    closedir(folder);
    return total;
}

static int fits(const char *path, int64_t end) {
    if (!controls->capacity) return 1;
    int64_t growth = end - bytes_under(AT_FDCWD, path);
    return growth <= 0 || bytes_under(AT_FDCWD, root) + growth <= controls->capacity;
}

// Trace a call that is about to be made. If it is to fail instead, set errno and return it.
static int refuse(enum kind kind, const char *path, int64_t offset, const void *data, int64_t size) {
    pthread_mutex_lock(&lock);
    int64_t number = controls->calls++;
    controls->syncs += kind == SYNC;
    int chosen = number >= controls->fail_from && number < controls->fail_until && controls->fail_kinds >> kind & 1;
    int error = chosen ? controls->error : 0;
    if (!error && (kind == WRITE || kind == ALLOCATE) && !fits(path, offset + size))
        error = controls->error_when_full ?: ENOSPC;
    int64_t header[] = {kind, error, offset, strlen(path), error ? 0 : size};
    struct iovec parts[] = {{header, sizeof header}, {(void *)path, header[3]}, {(void *)data, header[4]}};
    if (writev(trace, parts, 3) < 0) _exit(99);
    pthread_mutex_unlock(&lock);
    return errno = error;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
    va_end(rest);
    if (watched(path) && flags & O_CREAT && access(path, F_OK) && refuse(CREATE, path, 0, 0, 0)) return -1;
    if (watched(path) && flags & O_TRUNC && refuse(TRUNCATE, path, 0, 0, 0)) return -1;
    return REAL(open64)(path, flags, mode);
}

int mkdir(const char *path, mode_t mode) {
    return watched(path) && access(path, F_OK) && refuse(MKDIR, path, 0, 0, 0) ? -1 : REAL(mkdir)(path, mode);
}

ssize_t write(int file, const void *data, size_t size) {
    char path[PATH_MAX];
    if (watched_file(file, path) && refuse(WRITE, path, lseek(file, 0, SEEK_CUR), data, size)) return -1;
    struct iovec all = {(void *)data, size};
    return writev(file, &all, 1);  // Signal handlers write too, and must not call dlsym.
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    char path[PATH_MAX];
    if (watched_file(file, path) && refuse(WRITE, path, offset, data, size)) return -1;
    return REAL(pwrite64)(file, data, size, offset);
}

int ftruncate64(int file, off64_t size) {
    char path[PATH_MAX];
    return watched_file(file, path) && refuse(TRUNCATE, path, size, 0, 0) ? -1 : REAL(ftruncate64)(file, size);
}

int posix_fallocate64(int file, off64_t offset, off64_t size) {
    char path[PATH_MAX];
    if (watched_file(file, path) && refuse(ALLOCATE, path, offset + size, 0, 0)) return errno;
    return REAL(posix_fallocate64)(file, offset, size);
}

// The trace stands in for the disk, so nothing needs to reach the real one.
int fsync(int file) {
    char path[PATH_MAX];
    if (!watched_file(file, path)) return REAL(fsync)(file);
    usleep(controls->sync_microseconds + (strstr(path, "/tensors/") ? controls->file_sync_microseconds : 0));
    return refuse(SYNC, path, 0, 0, 0) ? -1 : 0;
}

int fdatasync(int file) { return fsync(file); }

int rename(const char *from, const char *to) {
    return watched(from) && refuse(RENAME, from, 0, to, strlen(to)) ? -1 : REAL(rename)(from, to);
}

int unlink(const char *path) {
    return watched(path) && !access(path, F_OK) && refuse(UNLINK, path, 0, 0, 0) ? -1 : REAL(unlink)(path);
}
