package seccomp

import (
	"encoding/binary"
	"strings"
	"testing"

	libseccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"abadge-sandbox/policies"
)

// verdict runs a compiled filter in an interpreter, so that the architecture
// this machine is not gets tested too.
func verdict(t *testing.T, filter []byte, arch uint32, number libseccomp.ScmpSyscall, args []uint32) uint32 {
	t.Helper()
	var program []bpf.Instruction
	for b := filter; len(b) > 0; b = b[8:] {
		program = append(program, bpf.RawInstruction{Op: binary.NativeEndian.Uint16(b), Jt: b[2], Jf: b[3], K: binary.NativeEndian.Uint32(b[4:])}.Disassemble())
	}
	vm, err := bpf.NewVM(program)
	if err != nil {
		t.Fatal(err)
	}
	// The interpreter loads words as big-endian, where seccomp loads them as they are.
	data := make([]byte, 64)
	binary.BigEndian.PutUint32(data, uint32(number))
	binary.BigEndian.PutUint32(data[4:], arch)
	for i, arg := range args {
		binary.BigEndian.PutUint32(data[16+8*i:], arg)
	}
	result, err := vm.Run(data)
	if err != nil {
		t.Fatal(err)
	}
	return uint32(result)
}

func TestProfileOnBothArchitectures(t *testing.T) {
	const allow, pretend = unix.SECCOMP_RET_ALLOW, unix.SECCOMP_RET_ERRNO
	const refuse, absent = pretend | uint32(unix.EPERM), pretend | uint32(unix.ENOSYS)
	for goarch, a := range map[string]struct {
		lib   libseccomp.ScmpArch
		audit uint32
	}{"amd64": {libseccomp.ArchAMD64, unix.AUDIT_ARCH_X86_64}, "arm64": {libseccomp.ArchARM64, unix.AUDIT_ARCH_AARCH64}} {
		filter, err := Compile(policies.Seccomp, goarch)
		if err != nil {
			t.Fatal(err)
		}
		check := func(want uint32, name string, args ...uint32) {
			number, err := libseccomp.GetSyscallFromNameByArch(name, a.lib)
			if got := verdict(t, filter, a.audit, number, args); err != nil || got != want {
				t.Errorf("%s: %s%x gets %#x, want %#x (%v)", goarch, name, args, got, want, err)
			}
		}
		for _, name := range strings.Fields("read openat execve futex mmap ppoll wait4 exit_group") {
			check(allow, name)
		}
		for _, name := range strings.Fields("unshare setns mount fsopen pivot_root ptrace bpf keyctl add_key io_uring_setup userfaultfd") {
			check(refuse, name)
		}
		check(allow, "clone", unix.CLONE_VM|unix.CLONE_THREAD|unix.CLONE_SIGHAND)
		for _, flag := range []uint32{unix.CLONE_NEWUSER, unix.CLONE_NEWNS, unix.CLONE_NEWPID, unix.CLONE_NEWNET, unix.CLONE_NEWIPC, unix.CLONE_NEWUTS, unix.CLONE_NEWCGROUP} {
			check(refuse, "clone", flag|unix.CLONE_VM)
		}
		check(absent, "clone3")
		check(allow, "socket", unix.AF_INET)
		check(absent, "socket", unix.AF_VSOCK)
		check(absent, "socket", unix.AF_PACKET)
		check(allow, "prlimit64", 0, unix.RLIMIT_NOFILE, 1)
		check(allow, "prlimit64", 0, unix.RLIMIT_CORE, 0)
		check(pretend, "prlimit64", 0, unix.RLIMIT_CORE, 1)
		for _, other := range []uint32{unix.AUDIT_ARCH_I386, unix.AUDIT_ARCH_ARM} {
			if got := verdict(t, filter, other, 3, nil); got != unix.SECCOMP_RET_KILL_PROCESS {
				t.Errorf("%s: another architecture gets %#x", goarch, got)
			}
		}
	}
}

// Compile skips a name that it does not know, so a typo would go unnoticed.
func TestEveryNameIsASystemCall(t *testing.T) {
	for line := range strings.Lines(policies.Seccomp) {
		line, _, _ = strings.Cut(line, "#")
		for _, word := range strings.Fields(line) {
			name, _, _ := strings.Cut(word, ":")
			if _, err := libseccomp.GetSyscallFromName(name); err != nil && name[0] != '[' && name != "fchmodat2" && name != "futex_waitv" {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}
