/* A crash's report: the signal, the native stack, the Python stacks and the last events.
 *
 * This runs in a signal handler, on a heap that may be ruined: it allocates nothing, and uses no
 * stdio. The unwinder and dl_iterate_phdr may take the loader's lock, and any part may follow a
 * wild pointer, so a part of the report that faults or hangs is abandoned for the next part. The
 * unwinder is libgcc's, which musl systems have too.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "raylite/crash.h"

#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unwind.h>

#include "raylite/waiting.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FRAME_LIMIT 32
#define EVENT_LIMIT 24
#define PART_LIMIT_S 5

static const struct {
    int number;
    const char *name;
} fatal[] = {
    {SIGSEGV, "SIGSEGV"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
    {SIGILL, "SIGILL"},   {SIGABRT, "SIGABRT"}, {SIGQUIT, "SIGQUIT"},
    {SIGTRAP, "SIGTRAP"}, /* a breakpoint that a killed debugger has left */
};

/* How to print each kind of event. The gdb script reads this table too. `subject` is 'i' for an id,
 * 't' for text, and 0 for none. */
const struct {
    const char *name;
    char subject;
} rl_event_kinds[RL_EVENT_KINDS] = {
    [RL_SUBMIT] = {"SUBMIT from pid", 'i'},   [RL_DONE] = {"DONE from pid", 'i'},
    [RL_PUT] = {"PUT from pid", 'i'},         [RL_ADD_REFERENCE] = {"ADD_REFERENCE from pid", 'i'},
    [RL_RELEASE] = {"RELEASE from pid", 'i'}, [RL_PIN] = {"PIN from pid", 'i'},
    [RL_UNPIN] = {"UNPIN from pid", 'i'},     [RL_WATCH] = {"WATCH from pid", 'i'},
    [RL_BLOCKED] = {"BLOCKED from pid", 'i'}, [RL_RESUMED] = {"RESUMED from pid", 'i'},
    [RL_FETCH] = {"FETCH from pid", 'i'},     [RL_ALLOCATE] = {"ALLOCATE from pid", 0},
    [RL_ABANDON] = {"ABANDON from pid", 0},   [RL_REQUEST] = {"REQUEST from pid", 't'},
    [RL_PULL] = {"PULL from pid", 'i'},
    [RL_YIELD] = {"YIELD from pid", 'i'},     [RL_EXECUTE] = {"EXECUTE to pid", 'i'},
    [RL_MESSAGE] = {"message from key", 't'}, [RL_STARTED] = {"start of worker", 0},
    [RL_EXITED] = {"exit of worker", 't'},
};

static rl_crash_settings settings;
static struct sigaction earlier[COUNT(fatal)];
static char signal_stack[128 * 1024];
static int reporter; /* the id of the thread that writes the report */
static sigjmp_buf escape;
static volatile sig_atomic_t is_in_part;

static int out;
static char line[512];
static size_t line_size;

static void put_at_most(const char *text, size_t limit) {
    for (; limit && *text && line_size < sizeof line - 1; limit--, text++)
        line[line_size++] = (unsigned char)*text < ' ' ? '?' : *text;
}

static void put(const char *text) { put_at_most(text, sizeof line); }

static void put_number(uint64_t number, unsigned base, int width) {
    char digits[24] = {0}, *first = digits + sizeof digits - 1;
    for (; number || width > 0; number /= base, width--)
        *--first = "0123456789abcdef"[number % base];
    put(first);
}

static void end_line(const char *text) {
    put(text);
    line[line_size++] = '\n';
    while (write(out, line, line_size) < 0 && errno == EINTR) {
    }
    line_size = 0;
}

void rl_write_events(const rl_event_log *event_log, int fd) {
    uint64_t now_ns = rl_now_ns();
    uint64_t index = event_log->count > EVENT_LIMIT ? event_log->count - EVENT_LIMIT : 0;
    out = fd;
    end_line("Last events, the newest last:");
    for (uint64_t end = event_log->count; index < end; index++) {
        const rl_event *event = &event_log->events[index % RL_EVENT_LOG_SIZE];
        uint64_t age_ms = (now_ns - event->at_ns) / 1000000;
        uint32_t kind = event->kind < RL_EVENT_KINDS ? event->kind : 0;
        put("  -");
        put_number(age_ms / 1000, 10, 1);
        put(".");
        put_number(age_ms % 1000, 10, 3);
        put(" s ");
        if (rl_event_kinds[kind].name) {
            put(rl_event_kinds[kind].name);
        } else {
            put("kind ");
            put_number(event->kind, 10, 1);
            put(" from pid");
        }
        put(" ");
        put_number(event->who, kind == RL_MESSAGE ? 16 : 10, 1);
        put(rl_event_kinds[kind].subject ? ": " : "");
        if (rl_event_kinds[kind].subject == 't')
            put_at_most(event->subject.text, RL_EVENT_TEXT_BYTES);
        for (size_t at = 0; rl_event_kinds[kind].subject == 'i' && at < sizeof(rl_id); at++)
            put_number((unsigned char)event->subject.text[at], 16, 2);
        end_line("");
    }
}

typedef struct {
    uintptr_t address; /* in memory, until find_file makes it relative to the file's base */
    const char *path;
    int skipped_count;
} place;

static int find_file(struct dl_phdr_info *file, size_t size, void *data) {
    static char program[PATH_MAX];
    place *found = data;
    (void)size;
    for (int index = 0; index < file->dlpi_phnum; index++) {
        const ElfW(Phdr) *part = &file->dlpi_phdr[index];
        uintptr_t offset = found->address - file->dlpi_addr - part->p_vaddr;
        if (part->p_type == PT_LOAD && offset < part->p_memsz) {
            int is_program =
                !found->skipped_count && readlink("/proc/self/exe", program, PATH_MAX - 1) > 0;
            found->path = is_program ? program : file->dlpi_name;
            found->address -= file->dlpi_addr;
            return 1;
        }
    }
    found->skipped_count++;
    return 0;
}

/* Searches the file's own symbol tables, since dladdr knows only exported names, and Cython's
 * functions are not exported. */
static const char *function_at(const char *image, uintptr_t address) {
    const ElfW(Ehdr) *header = (const void *)image;
    const ElfW(Shdr) *sections = (const void *)(image + header->e_shoff);
    for (const ElfW(Shdr) *table = sections; table < sections + header->e_shnum; table++) {
        const ElfW(Sym) *symbol = (const void *)(image + table->sh_offset);
        int has_symbols = table->sh_type == SHT_SYMTAB || table->sh_type == SHT_DYNSYM;
        for (size_t left = has_symbols ? table->sh_size / sizeof *symbol : 0; left; left--) {
            uintptr_t start = symbol->st_value;
#ifdef __arm__
            start &= ~(uintptr_t)1; /* marks Thumb code */
#endif
            if ((symbol->st_info & 15) == STT_FUNC && address - start < symbol->st_size)
                return image + sections[table->sh_link].sh_offset + symbol->st_name;
            symbol++;
        }
    }
    return "??";
}

/* Writes one line of the native stack. Returns whether the address is in any loaded file. */
static int write_frame(int depth, uintptr_t address) {
    place found = {address, NULL, 0};
    dl_iterate_phdr(find_file, &found);
    int fd = found.path ? open(found.path, O_RDONLY | O_CLOEXEC) : -1;
    size_t size = fd < 0 ? 0 : (size_t)lseek(fd, 0, SEEK_END);
    char *image = fd < 0 ? MAP_FAILED : mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    put("  #");
    put_number(depth, 10, 1);
    put(" ");
    put(image == MAP_FAILED ? "??" : function_at(image, found.address));
    put(" in ");
    put(found.path ? found.path : "??");
    put(" at 0x");
    put_number(found.address, 16, 1);
    end_line("");
    if (image != MAP_FAILED) munmap(image, size);
    if (fd >= 0) close(fd);
    return found.path != NULL;
}

typedef struct {
    uintptr_t interrupted_at;
    int depth; /* 0 while the frames are the handler's own */
} walk;

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *context, void *data) {
    walk *state = data;
    uintptr_t address = _Unwind_GetIP(context);
    if (!state->depth)
        state->depth = address == state->interrupted_at;
    else if (address)
        write_frame(state->depth++, address - 1); /* within the call, not after it */
    return state->depth < FRAME_LIMIT ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* ADDRESS is the instruction that the signal interrupted. CALLER is the return address, which is
 * right only if the interrupted function has only just been called. */
#if defined(__x86_64__)
#define ADDRESS(machine) (machine).gregs[REG_RIP]
#define CALLER(machine) *(uintptr_t *)(machine).gregs[REG_RSP]
#elif defined(__i386__)
#define ADDRESS(machine) (machine).gregs[REG_EIP]
#define CALLER(machine) *(uintptr_t *)(machine).gregs[REG_ESP]
#elif defined(__aarch64__)
#define ADDRESS(machine) (machine).pc
#define CALLER(machine) (machine).regs[30]
#elif defined(__arm__)
#define ADDRESS(machine) (machine).arm_pc
#define CALLER(machine) ((machine).arm_lr & ~1u)
#endif

static void write_native_stack(const ucontext_t *context) {
    walk state = {0, 0};
    end_line("Native stack, the innermost first (`addr2line -e FILE ADDRESS` gives the line):");
#ifdef ADDRESS
    state.interrupted_at = ADDRESS(context->uc_mcontext);
    /* After a call through a wild pointer, the unwinder has nothing to go by. */
    if (!write_frame(0, state.interrupted_at)) write_frame(1, CALLER(context->uc_mcontext) - 1);
#else
    state.depth = 1; /* The handler's own frames are shown too. */
#endif
    _Unwind_Backtrace(visit_frame, &state);
}

static void write_python_stacks(const ucontext_t *context) {
    struct sigaction action;
    (void)context;
    sigaction(settings.python_signal, NULL, &action);
    /* After a fatal error of its own, Python has already written the stacks, and has removed the
     * handler of python_signal. */
    if (action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) {
        end_line("Python stacks:");
        action.sa_handler(settings.python_signal);
    }
}

static void write_last_events(const ucontext_t *context) {
    (void)context;
    rl_write_events(settings.event_log, out);
}

static void on_alarm(int number) {
    if (syscall(SYS_gettid) != reporter)
        syscall(SYS_tgkill, getpid(), reporter, number);
    else if (is_in_part)
        siglongjmp(escape, 1);
}

static void attempt(void (*part)(const ucontext_t *), const ucontext_t *context) {
    if (sigsetjmp(escape, 1)) {
        end_line("  (The rest could not be read.)");
    } else {
        is_in_part = 1;
        alarm(PART_LIMIT_S);
        part(context);
    }
    is_in_part = 0;
    alarm(0);
}

/* Whether the signal will come again by itself when the handler returns. */
static int is_fault(const siginfo_t *info) {
    return info->si_code > 0 && info->si_signo != SIGQUIT && info->si_signo != SIGTRAP;
}

static void write_heading(const siginfo_t *info) {
    put(settings.heading);
    for (size_t index = 0; index < COUNT(fatal); index++)
        if (fatal[index].number == info->si_signo) put(fatal[index].name);
    if (info->si_code <= 0) {
        put(", sent by pid ");
        put_number(info->si_pid, 10, 1);
    } else if (is_fault(info)) {
        put(" at address 0x");
        put_number((uintptr_t)info->si_addr, 16, 1);
    }
    end_line(".");
}

/* Whether `fd` and stderr are the same file. fstat would tell this too, but would tie a wheel to
 * glibc 2.33. */
static int is_stderr(int fd) {
    static char ours[PATH_MAX], theirs[PATH_MAX];
    put("/proc/self/fd/");
    put_number(fd, 10, 1);
    line[line_size] = 0;
    line_size = 0;
    ssize_t size = readlink(line, ours, PATH_MAX);
    return size > 0 && readlink("/proc/self/fd/2", theirs, PATH_MAX) == size &&
           !memcmp(ours, theirs, size);
}

/* Writes the report to the log, and copies it to stderr if stderr is not the log. */
static void report(const siginfo_t *info, const ucontext_t *context) {
    struct sigaction alarm_action = {.sa_handler = on_alarm};
    sigaction(SIGALRM, &alarm_action, NULL);
    out = 2;
    line_size = 0;
    int log = open(settings.log_path, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    int terminal = log < 0 || is_stderr(log) ? -1 : dup(2);
    off_t start = lseek(log, 0, SEEK_END);
    if (terminal >= 0) dup2(log, 2);
    write_heading(info);
    attempt(write_native_stack, context);
    attempt(write_python_stacks, context);
    attempt(write_last_events, context);
    put("If `ulimit -c` allows a core dump, kernel.core_pattern names it, starting from ");
    put(settings.core_folder);
    end_line(".");
    if (terminal >= 0) {
        ssize_t count;
        dup2(terminal, 2);
        lseek(log, start, SEEK_SET);
        while ((count = read(log, line, sizeof line)) > 0 && write(2, line, count) > 0) {
        }
    }
}

static void restore_handlers(void) {
    for (size_t index = 0; index < COUNT(fatal); index++)
        sigaction(fatal[index].number, &earlier[index], NULL);
}

static void on_crash(int number, siginfo_t *info, void *context) {
    int thread = syscall(SYS_gettid), first = 0;
    sigset_t only;
    if (!__atomic_compare_exchange_n(&reporter, &first, thread, 0, __ATOMIC_SEQ_CST,
                                     __ATOMIC_SEQ_CST)) {
        if (first == thread && is_in_part) siglongjmp(escape, 1);
        while (first != thread) pause(); /* The reporter will end the process. */
    } else {
        report(info, context);
    }
    restore_handlers();
    if (chdir(settings.core_folder) < 0) end_line("Its session's folder is gone.");
    /* On return a fault happens again, and a signal that was sent is delivered again. Either way
     * the core shows the code that was running, not this handler. */
    if (!is_fault(info)) {
        sigemptyset(&only);
        sigaddset(&only, number);
        sigprocmask(SIG_BLOCK, &only, NULL);
        raise(number);
    }
}

int rl_catch_crashes(rl_crash_settings given) {
    stack_t stack = {.ss_sp = signal_stack, .ss_size = sizeof signal_stack};
    struct sigaction action = {.sa_sigaction = on_crash,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
    settings = given;
    if (sigaltstack(&stack, NULL) < 0) return -errno;
    for (size_t index = 0; index < COUNT(fatal); index++) {
        if (sigaction(fatal[index].number, &action, &earlier[index]) < 0) return -errno;
        /* A shell's background jobs inherit SIGQUIT as ignored, but a crash must end the
         * process. */
        if (earlier[index].sa_handler == SIG_IGN) earlier[index].sa_handler = SIG_DFL;
    }
    return -pthread_atfork(NULL, NULL, restore_handlers);
}
