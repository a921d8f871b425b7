package integration

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// attempts are forbidden calls, with what the filter answers. Their arguments
// are such that the kernel itself answers something else, which is the control.
var attempts = []struct {
	name string
	want unix.Errno
	try  func() unix.Errno
}{
	{"unshare", unix.EPERM, raw(unix.SYS_UNSHARE, 0)},
	{"setns", unix.EPERM, raw(unix.SYS_SETNS, ^uintptr(0))},
	{"clone a user namespace", unix.EPERM, raw(unix.SYS_CLONE, unix.CLONE_NEWUSER|unix.CLONE_FS)},
	{"clone a mount namespace", unix.EPERM, raw(unix.SYS_CLONE, unix.CLONE_NEWNS|unix.CLONE_FS)},
	{"clone3", unix.ENOSYS, raw(unix.SYS_CLONE3, 0, 0)},
	{"mount", unix.EPERM, raw(unix.SYS_MOUNT, 1, 1, 1)},
	{"umount2", unix.EPERM, raw(unix.SYS_UMOUNT2, 1, 0xffff)},
	{"open_tree", unix.EPERM, raw(unix.SYS_OPEN_TREE, 0, 1, 0)},
	{"ptrace", unix.EPERM, raw(unix.SYS_PTRACE, unix.PTRACE_PEEKDATA, 0x3fffffff)},
	{"process_vm_readv", unix.EPERM, raw(unix.SYS_PROCESS_VM_READV, 0, 0, 0, 0, 0, 1)},
	{"pidfd_getfd", unix.EPERM, raw(unix.SYS_PIDFD_GETFD, 0, 0, 1)},
	{"bpf", unix.EPERM, raw(unix.SYS_BPF, 0, 1, 1<<20)},
	{"keyctl", unix.EPERM, raw(unix.SYS_KEYCTL, 0xffff)},
	{"add_key", unix.EPERM, raw(unix.SYS_ADD_KEY, 1, 1, 0, 0, 0)},
	{"io_uring_enter", unix.EPERM, raw(unix.SYS_IO_URING_ENTER, 0, 0, 0, 0, 0, 0)},
	{"perf_event_open", unix.EPERM, raw(unix.SYS_PERF_EVENT_OPEN, 0, 0, 0, 0, 0xffff)},
	{"a vsock", unix.ENOSYS, raw(unix.SYS_SOCKET, unix.AF_VSOCK, unix.SOCK_STREAM)},
	{"a vsock behind high bits", unix.ENOSYS, raw(unix.SYS_SOCKET, 2<<32|unix.AF_VSOCK, unix.SOCK_STREAM)},
	{"netfilter netlink", unix.ENOSYS, raw(unix.SYS_SOCKET, unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER)},
	{"a core limit behind high bits", unix.ENOSYS, func() unix.Errno {
		_, _, errno := unix.RawSyscall6(unix.SYS_PRLIMIT64, 0, 1<<32|unix.RLIMIT_CORE, uintptr(unsafe.Pointer(new(unix.Rlimit))), 0, 0, 0)
		return errno
	}},
}

func raw(number uintptr, a ...uintptr) func() unix.Errno {
	return func() unix.Errno {
		a = append(a, make([]uintptr, 6)...)
		_, _, errno := unix.RawSyscall6(number, a[0], a[1], a[2], a[3], a[4], a[5])
		return errno
	}
}

func init() {
	probes["syscalls"] = func([]string) int {
		for _, a := range attempts {
			fmt.Println(int(a.try()))
		}
		return 0
	}
	probes["x32"] = func([]string) int {
		raw(0x40000000 | unix.SYS_GETPID)()
		return 0
	}
}

// bpfIsOff reports whether the kernel refuses ordinary users any bpf call, as the
// filter does, which leaves no control. Later kernels read the arguments first.
func bpfIsOff() bool {
	setting, _ := os.ReadFile("/proc/sys/kernel/unprivileged_bpf_disabled")
	return string(setting) != "0\n" && !kernelAtLeast(6, 5)
}

func TestSeccomp(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		h.showTools()
		c := h.serve(open())
		confined := strings.Fields(h.debug(probe, "syscalls").ok())
		free := strings.Fields(h.unconfined(probe, "syscalls").ok())
		for i, a := range attempts {
			if want := fmt.Sprint(int(a.want)); confined[i] != want || free[i] == want && (a.name != "bpf" || !bpfIsOff()) {
				t.Errorf("%s: errno %s in the sandbox and %s outside; want %s only inside", a.name, confined[i], free[i], want)
			}
		}
		h.unconfined("unshare", "--user", "true").ok()
		h.debug("unshare", "--user", "true").fails(1, "Operation not permitted")
		if runtime.GOARCH == "amd64" {
			h.unconfined(probe, "x32").ok()
			c.exits(128+int(syscall.SIGSYS), args{"itemId": "token", "command": probe, "args": []string{"x32"}})
		}
		if cores, _ := os.ReadDir(h.workspace); len(cores) > 0 {
			t.Errorf("the workspace has %v", cores)
		}
	})
}
