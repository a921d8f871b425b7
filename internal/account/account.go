// Package account finds the account that owns the store, and takes it on.
package account

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"runtime"
	"strconv"
	"syscall"

	"github.com/moby/sys/userns"
	"golang.org/x/sys/unix"
)

// Name is the keeper's account, where the host has it.
const Name = "abadge"

// Reserved is the keeper's uid and gid on other hosts. It lies in a gap that
// neither adduser nor systemd allocates from.
const Reserved = 60917

// ID is a user and its primary group.
type ID struct{ UID, GID int }

// Self returns the current process's ID.
func Self() ID { return ID{os.Geteuid(), os.Getegid()} }

// Privileged reports whether this process is the host's root. Root in a user
// namespace has no uids to spare, and counts as an ordinary user.
func Privileged() bool { return os.Geteuid() == 0 && !userns.RunningInUserNS() }

// Keeper returns the account that a new store belongs to.
func Keeper() ID {
	if !Privileged() {
		return Self()
	}
	if id, err := Lookup(Name); err == nil {
		return id
	}
	return ID{Reserved, Reserved}
}

// Lookup resolves an account's name, or a uid, which needs no account.
func Lookup(name string) (ID, error) {
	find := user.Lookup
	uid, err := strconv.ParseUint(name, 10, 31)
	numeric := err == nil
	if numeric {
		find = user.LookupId
	}
	u, err := find(name)
	if err != nil && numeric {
		return ID{int(uid), int(uid)}, nil
	} else if err != nil {
		return ID{}, errors.New("there is no such account")
	}
	id, uidErr := strconv.Atoi(u.Uid)
	gid, gidErr := strconv.Atoi(u.Gid)
	return ID{id, gid}, errors.Join(uidErr, gidErr)
}

// Groups returns all of id's groups.
func (id ID) Groups() []int {
	groups := []int{id.GID}
	if u, err := user.LookupId(strconv.Itoa(id.UID)); err == nil {
		names, _ := u.GroupIds()
		for _, name := range names {
			if gid, err := strconv.Atoi(name); err == nil {
				groups = append(groups, gid)
			}
		}
	}
	return groups
}

// Owner returns who owns the file that info describes.
func Owner(info os.FileInfo) ID {
	stat := info.Sys().(*syscall.Stat_t)
	return ID{int(stat.Uid), int(stat.Gid)}
}

// Become calls open with id's file access, then gives up root for good. In a
// process that is not privileged it only calls open.
//
// While open runs it may also pass through directories that id may not, so a
// home under /root works: SQLite opens by absolute path alone. It must not hand
// its work to another goroutine.
func Become(id ID, open func() error) error {
	if !Privileged() {
		return open()
	}
	if err := syscall.Setgroups(nil); err != nil {
		return fmt.Errorf("drop root: %w", err)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	err := searchAs(id)
	if err == nil {
		err = open()
	}
	// These two act on every thread, and clear its capabilities.
	if err := errors.Join(syscall.Setresgid(id.GID, id.GID, id.GID), syscall.Setresuid(id.UID, id.UID, id.UID)); err != nil {
		return fmt.Errorf("drop root: %w", err)
	}
	return err
}

func searchAs(id ID) error {
	if err := errors.Join(unix.Setfsgid(id.GID), unix.Setfsuid(id.UID)); err != nil {
		return err
	}
	// Setfsuid has just cleared the file capabilities from the effective set.
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var caps [2]unix.CapUserData
	if err := unix.Capget(&header, &caps[0]); err != nil {
		return err
	}
	caps[0].Effective |= caps[0].Permitted & (1 << unix.CAP_DAC_READ_SEARCH)
	return unix.Capset(&header, &caps[0])
}

// Undumpable keeps this process's memory from core files, and from ptrace and
// /proc for every account but root.
func Undumpable() error {
	return os.NewSyscallError("prctl", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}
