// Package seccomp compiles the system call profile to BPF, which the launcher
// does once, and loads it, which each sandbox's init does.
package seccomp

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"unsafe"

	libseccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

// Compile turns profile into a filter for the architecture that Go calls goarch.
func Compile(profile, goarch string) ([]byte, error) {
	arch, ok := map[string]libseccomp.ScmpArch{"amd64": libseccomp.ArchAMD64, "arm64": libseccomp.ArchARM64}[goarch]
	if !ok {
		return nil, fmt.Errorf("there is no seccomp profile for %s", goarch)
	}
	filter, err := libseccomp.NewFilter(errno(unix.ENOSYS))
	if err != nil {
		return nil, err
	}
	defer filter.Release()
	if native, err := libseccomp.GetNativeArch(); err != nil {
		return nil, err
	} else if native != arch {
		if err := errors.Join(filter.AddArch(arch), filter.RemoveArch(native)); err != nil {
			return nil, err
		}
	}
	// Level 2 is a binary search in place of a comparison with each call in turn.
	if err := errors.Join(filter.SetBadArchAction(libseccomp.ActKillProcess), filter.SetOptimize(2)); err != nil {
		return nil, err
	}
	if err := addRules(filter, profile); err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("seccomp", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	out := os.NewFile(uintptr(fd), "seccomp")
	defer out.Close()
	if err := filter.ExportBPF(out); err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(out, 0, 1<<20))
}

func errno(e unix.Errno) libseccomp.ScmpAction { return libseccomp.ActErrno.SetReturnCode(int16(e)) }

func addRules(filter *libseccomp.ScmpFilter, profile string) error {
	sections := map[string]libseccomp.ScmpAction{"[allow]": libseccomp.ActAllow, "[pretend]": errno(0), "[refuse]": errno(unix.EPERM)}
	condition := regexp.MustCompile(`^([0-5])(?:&(\w+))?(=|!=)([\w,]+)$`)
	action := libseccomp.ActInvalid
	for line := range strings.Lines(profile) {
		line, _, _ = strings.Cut(line, "#")
		for _, word := range strings.Fields(line) {
			if next, ok := sections[word]; ok {
				action = next
			} else if err := addRule(filter, action, strings.Split(word, ":"), condition); err != nil {
				return fmt.Errorf("seccomp rule %s: %w", word, err)
			}
		}
	}
	return nil
}

func addRule(filter *libseccomp.ScmpFilter, action libseccomp.ScmpAction, parts []string, condition *regexp.Regexp) error {
	call, err := libseccomp.GetSyscallFromName(parts[0])
	if errors.Is(err, libseccomp.ErrSyscallDoesNotExist) {
		// Newer than this libseccomp. It gets ENOSYS like any unlisted call.
		return nil
	} else if err != nil {
		return err
	}
	// libseccomp takes conditions that must all hold, so alternatives multiply out.
	rules := [][]libseccomp.ScmpCondition{nil}
	for _, part := range parts[1:] {
		m := condition.FindStringSubmatch(part)
		if m == nil {
			return errors.New("bad condition")
		}
		var longer [][]libseccomp.ScmpCondition
		for text := range strings.SplitSeq(m[4], ",") {
			value, valueErr := strconv.ParseUint(text, 0, 64)
			mask, maskErr := strconv.ParseUint(cmp.Or(m[2], "0"), 0, 64)
			if err := errors.Join(valueErr, maskErr); err != nil {
				return err
			}
			c := libseccomp.ScmpCondition{Argument: uint(m[1][0] - '0'), Op: libseccomp.CompareEqual, Operand1: value}
			if m[3] == "!=" {
				c.Op = libseccomp.CompareNotEqual
			} else if mask != 0 {
				c.Op, c.Operand1, c.Operand2 = libseccomp.CompareMaskedEqual, mask, value
			}
			for _, rule := range rules {
				longer = append(longer, append(rule[:len(rule):len(rule)], c))
			}
		}
		rules = longer
	}
	for _, rule := range rules {
		if err := filter.AddRuleConditional(call, action, rule); err != nil {
			return err
		}
	}
	return nil
}

// Load confines every thread of this process, and all that it starts, by a
// compiled filter. no_new_privs must be set.
func Load(filter []byte) error {
	if len(filter) == 0 || len(filter)%unix.SizeofSockFilter != 0 {
		return errors.New("the seccomp filter is malformed")
	}
	program := unix.SockFprog{
		Len:    uint16(len(filter) / unix.SizeofSockFilter),
		Filter: (*unix.SockFilter)(unsafe.Pointer(&filter[0])),
	}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER,
		unix.SECCOMP_FILTER_FLAG_TSYNC|unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return os.NewSyscallError("seccomp", errno)
	}
	return nil
}
